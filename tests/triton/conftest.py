import sys
from pathlib import Path

import imbrex
import torch

sys.path.append(str(Path(__file__).parents[1] / "python"))
imbrex.triton.enable()
torch.manual_seed(0)
