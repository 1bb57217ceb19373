"""The CPU's property tests, on fewer examples."""

from test_attention import (  # noqa: F401
    test_any_rank_broadcast_or_empty,
    test_dropout_uses_one_mask_both_ways,
    test_nan_stays_in_its_row,
    test_shapes_strides_and_masks,
)
from test_language_operators import (  # noqa: F401
    test_dropout_has_one_mask_both_ways_whatever_the_strides,
    test_embedding,
    test_gates,
    test_linear_cross_entropy,
    test_rms_norm,
    test_rotary,
)
from test_operators import (  # noqa: F401
    test_broadcasting,
    test_cross_entropy,
    test_gelu_of_extremes,
    test_layer_norm,
    test_linear,
    test_matmul,
    test_softmax,
    test_softmax_of_extremes,
    test_sum,
)
