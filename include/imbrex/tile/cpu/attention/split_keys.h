// Cuts each group's visible keys into parts, and holds the parts' results until they are joined.
#pragma once

#include "imbrex/tile/cpu/attention/query_group.h"

namespace imbrex::tile::cpu {

// Holds one part's results. Each row has its weighted sum of values, which is not yet normalised, and two statistics.
struct PartialAttention {
  Matrix<float> mixed;
  float *maxima, *sums;
};

// The cuts depend on the shapes and on the ends of the mask, and never on the number of threads.
template <class Body>
class SplitKeys {
 public:
  SplitKeys(Temporaries& temporaries, const AttentionWork& work)
      : rows(QueryGroup::heads_in(work) * work.scores.rows()),
        groups(work.scores.batch() / QueryGroup::heads_in(work)),
        states_(temporaries.take<GroupState>(groups)),
        stride_(round_up(work.value_size, line_floats)),
        partial_floats_(rows * stride_ + round_up(2 * rows, line_floats)) {
    Span keys{0, work.scores.columns()};
    for (Index number = 0; number < groups; ++number) {
      if (work.mask_kind != MaskKind::none) {
        const QueryGroup group(work, number);
        if (number == 0 || !group.has_mask_of(QueryGroup(work, number - 1)))
          keys = group.visible_among<Body>({0, work.scores.columns()});
      }
      new (states_ + number) GroupState{keys, {0}};
      visible_keys += keys.count;
    }
    // Long parts cost less for each key, but 16 cores should each get three.
    constexpr Index shortest = 128, wanted_parts = 48;
    part_keys = shortest * std::clamp<Index>(visible_keys / (wanted_parts * shortest), 1, 4);
    for (Index group = 0; group < groups; ++group) most_parts = std::max(most_parts, parts_of(group));
    partials_ = temporaries.take<float>(groups * most_parts * partial_floats_);
  }

  // A group that sees no key has one empty part.
  Index parts_of(Index group) const { return std::max<Index>(ceil_div(states_[group].keys.count, part_keys), 1); }

  Span keys_of(Index group, Index part) const {
    const Span all = states_[group].keys;
    return intersection(all, {all.first + part * part_keys, part_keys});
  }

  PartialAttention partial(Index group, Index part) const {
    float* first = partials_ + (group * most_parts + part) * partial_floats_;
    return {{first, stride_, 1}, first + rows * stride_, first + rows * stride_ + rows};
  }

  // Notes that one more part is done, and returns whether that was the group's last.
  bool finish_part(Index group) const {
    const Index parts = parts_of(group);
    return parts == 1 || states_[group].finished.fetch_add(1, std::memory_order_acq_rel) + 1 == parts;
  }

  const Index rows, groups;
  Index visible_keys = 0, part_keys = 0, most_parts = 1;

 private:
  struct GroupState {
    Span keys;
    alignas(64) std::atomic<Index> finished;  // It has its own cache line, since workers write to it.
  };

  GroupState* states_;
  Index stride_, partial_floats_;
  float* partials_ = nullptr;
};

}  // namespace imbrex::tile::cpu
