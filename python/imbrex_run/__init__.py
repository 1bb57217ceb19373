"""Implements `imbrex run`. Every Python process of the program loads a part of it, so it imports no PyTorch.

`command.py` puts the flags into the environment, and replaces itself by the program. Each Python then finds
`site/sitecustomize.py`, which starts `startup.py`. That waits for `import torch`, and only then imports imbrex.
"""
