"""The peer for speed: what a careful researcher writes with timm and scikit-learn, on pooled data.

python plain_script.py BUSI_FOLDER BACKBONE SIZE
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.transforms import v2

folder, name, size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
paths = sorted(path for path in folder.rglob("*.png") if "mask" not in path.name)
labels = [path.parent.name for path in paths]

model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size).eval()
config = timm.data.resolve_model_data_config(model)
steps = [v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
transform = v2.Compose([*steps, v2.Normalize(config["mean"], config["std"])])
with torch.inference_mode():
    batches = (paths[start : start + 8] for start in range(0, len(paths), 8))
    images = (torch.stack([transform(Image.open(p).convert("RGB")) for p in b]) for b in batches)
    features = torch.cat([model(batch) for batch in images]).numpy()

ridge = make_pipeline(StandardScaler(), RidgeClassifierCV([10.0**n for n in range(5)]))
folds = StratifiedKFold(5, shuffle=True, random_state=0)
print(balanced_accuracy_score(labels, cross_val_predict(ridge, features, labels, cv=folds)))
