# FedAvg's optimiser and class weights for a head on frozen features, before it is compared with solved heads.
data:
  augment: {recipe: none}
train: {strategy: fedavg}
tuning:
  trials: 16
  space:
    train.optimizer: [adam, sgd]
    train.lr: {low: 0.000003, high: 0.003, log: true}
    train.class_weights: [none, balanced]
