# Does each site gain by borrowing, and by choosing whom from? The seed changes nothing in a solved
# head, so folds take its place: every image is tested once.
data:
  split: {folds: 3}
model: {freeze: full}
ablation:
  variants:
    alone: {train.strategy: standalone, train.standalone.solve: true}
    borrow: {train.strategy: borrow}
    by site: {train.strategy: borrow, train.borrow.by_site: true}
