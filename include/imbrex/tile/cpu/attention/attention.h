// Chooses between attention's two forward schedules, and gives the backward pass statistics that suit it.
#pragma once

#include "imbrex/tile/cpu/attention/backward.h"
#include "imbrex/tile/cpu/attention/few_queries.h"

namespace imbrex::tile::cpu {

template <class Body>
void run_attention(const Context& context, const Body& body, const AttentionWork& work) {
  if (!has_few_queries(body, work) || !attend_few_queries(context, body, work)) attention(context, body, work);
}

// The backward pass needs the maximum of the very scores that it computes, since it would magnify the rounding of a
// large score. A few queries were summed in another order, so their statistics are computed again, with no values.
template <class Body>
void run_attention_backward(const Context& context, const Body& body, AttentionBackwardWork work) {
  Temporaries temporaries(context);
  if (has_few_queries(body, work)) {
    Index stride = 1;
    for (int axis = column_axis; axis >= 0; --axis) {
      work.statistics.strides[axis] = stride;
      stride *= axis == column_axis ? work.scores.rows() : axis == row_axis ? 2 : work.scores.sizes[axis];
    }
    work.statistics.data = temporaries.take<float>(stride);
    AttentionWork scores_alone = static_cast<const AttentionWork&>(work);
    scores_alone.value_size = 0;
    attention(context, body, scores_alone);
  }
  attention_backward(context, body, work);
}

}  // namespace imbrex::tile::cpu
