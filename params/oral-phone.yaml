# The oral study with the model that `auto` makes for photos from a new source, small enough for a phone.
data:
  sites:
    photos: {path: data/oral-kaggle}
    lips-tongue: {path: data/oral-lips-tongue, role: test}
  positive: cancer
  split: {val: 0.15, test: 0.15}
train:
  strategy: auto
  auto: {goal: new_site}
export:
  title: Oral screening
  precisions: [int8]
  labels: {cancer: Suspicious, non-cancer: Non-Suspicious}
  texts:
    instruction: Photograph the sore or patch in the mouth. Fill the frame, use good light, and hold still.
    after_finding: Refer to a dentist or a doctor within two weeks.
    after_no_finding: Refer anyway if a sore, lump or patch has lasted two weeks.
