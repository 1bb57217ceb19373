"""Skips the padded positions of a batch, where the flow of data shows that nothing reads them.

A skipped row holds a stand-in, so it differs from stock's, and so does whatever is computed from it. `marks` keeps
track of such elements, and `rules` says how each operator passes them on or ends them. Those rules are applied twice:

1. Before a traced block runs, `candidates` proposes rows from the block's masks, and `analysis` follows them through
   its graph. If attention hides them as keys and they stay within their rows, `packed_graph` leaves them out, and
   `packed_heads` does so round attention. `proof` shows once that an ordinary graph keeps rows apart, so that each call
   only has to look at its attentions.
2. Between and after the blocks, `tracker` follows the marks through the rest of the model's call. If something reads
   a marked element, `tape` computes the blocks again in full, so that the reader gets stock's value. `sentinel` notices
   the readers that bypass the tracker, `extensions` those that bypass even the sentinel, and `guard` the gradients that
   reach a skipped row.

`policy` decides from earlier calls whether to skip, to watch without skipping, or to do neither.
"""
