"""Blocks run as plans on a simulated GPU and on Sunway too."""

import imbrex
import models
from reference import assert_model


def test_a_block_runs_as_a_plan():
    model, batch = models.vit()
    profile = assert_model(model, batch, "linear", prepare=lambda model: imbrex.optimize(model, compile=True))
    assert "ViTLayer (backward) ran as a plan" in str(profile)
