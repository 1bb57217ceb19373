"""A Triton back end. `backend.py` lists its stages in order."""
