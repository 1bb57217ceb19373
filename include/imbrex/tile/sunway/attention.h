// The `attention` schedule on a compute core. The backward pass has one main loop that holds queries and one that holds
// keys, so that no two cores add to one gradient.
#pragma once

#include "imbrex/tile/sunway/main_loop.h"

namespace imbrex::tile::sunway {

template <class Body>
class AttentionSchedule {
 public:
  explicit AttentionSchedule(const Job& job)
      : body_(job.body_as<Body>()),
        main_loop_(job, arena_),
        work_(main_loop_.work),
        heads_(main_loop_.take(arena_, work_.head_size)),
        values_(main_loop_.take(arena_, work_.value_size)),
        scores_(main_loop_.take(arena_, main_loop_.plan.rows)),
        gradients_(main_loop_.take(arena_, main_loop_.plan.rows)) {
    if (main_loop_.plan.pass == Pass::forward) return;
    dheads_ = main_loop_.take(arena_, work_.head_size);
    dvalues_ = main_loop_.take(arena_, work_.value_size);
    if (Body::modifies) slopes_ = main_loop_.take(arena_, main_loop_.plan.rows);
  }

  void run(Index task) {
    main_loop_.move_to(task);
    switch (main_loop_.plan.pass) {
      case Pass::forward: return forward();
      case Pass::query_gradients: return query_gradients();
      case Pass::key_gradients: return key_gradients();
    }
  }

 private:
  static constexpr Index most_lanes = 4 * micro_columns;

  // The running totals of the queries that a core holds.
  struct alignas(32) QueryTotals {
    float maxima[most_lanes], sums[most_lanes], others[most_lanes];
  };

  void forward() {
    const Span& queries = main_loop_.held;
    const auto dropout = body_.dropout_of(main_loop_.head);
    QueryTotals totals;
    const auto rescale = [&](Floats x, Index /*row*/, Index lane) { return x * load(totals.others + lane); };
    for (Index lane = 0; lane < queries.count; lane += width) {
      store(totals.maxima + lane, -infinity);
      store(totals.sums + lane, 0.F);
    }
    main_loop_.hold(work_.query, work_.head_size, heads_);
    main_loop_.clear(values_, work_.value_size);

    main_loop_.for_each_tile(0, body_.visible_keys(queries.end(), work_.scores.columns()), [&](const Streamed& keys) {
      score(keys);
      for (Index lane = 0; lane < queries.count; lane += width) {
        Floats maximum = load(totals.maxima + lane), sum = load(totals.sums + lane);
        store(totals.others + lane,
              Body::online_softmax_step(down(scores_, keys, lane), maximum, sum, dropout, positions_down(keys, lane)));
        store(totals.maxima + lane, maximum);
        store(totals.sums + lane, sum);
      }
      main_loop_.change(values_, work_.value_size, rescale);
      main_loop_.mix(keys.values, keys.span.count, scores_, work_.value_size, values_);
    });

    for (Index lane = 0; lane < queries.count; lane += width)
      store(totals.others + lane, Body::inverse_sum(load(totals.sums + lane)));
    main_loop_.change(values_, work_.value_size, rescale);
    Transfers transfers;
    transfers.put(main_loop_.matrix(work_.statistics).from(0, queries.first), totals.maxima, most_lanes, 2,
                  queries.count);
    main_loop_.release(values_, work_.value_size, main_loop_.matrix(work_.out));
    transfers.wait();
  }

  void query_gradients() {
    const Span& queries = main_loop_.held;
    const auto dropout = body_.dropout_of(main_loop_.head);
    QueryTotals totals;
    Transfers transfers;
    transfers.get(totals.maxima, most_lanes, main_loop_.matrix(work_.statistics).from(0, queries.first), 2,
                  queries.count);
    main_loop_.hold(work_.query, work_.head_size, heads_);
    main_loop_.hold(work_.dout, work_.value_size, values_);
    main_loop_.hold(work_.out, work_.value_size, dvalues_);
    for (Index lane = 0; lane < queries.count; lane += width) {
      Floats dot = 0.F;
      for (Index row = 0; row < work_.value_size; ++row)
        dot = fma(load(dvalues_.at(row, lane)), load(values_.at(row, lane)), dot);
      store(totals.others + lane, dot);
    }
    float* dots = main_loop_.plan.out_dot_douts + main_loop_.head * work_.scores.rows() + queries.first;
    transfers.put({dots, 0, 1}, totals.others, queries.count, 1, queries.count);
    main_loop_.clear(dheads_, work_.head_size);
    transfers.wait();

    main_loop_.for_each_tile(0, body_.visible_keys(queries.end(), work_.scores.columns()), [&](const Streamed& keys) {
      score(keys);
      main_loop_.correlate(keys.values, keys.span.count, values_, work_.value_size, gradients_);
      for (Index lane = 0; lane < queries.count; lane += width) {
        Body::differentiate(down(scores_, keys, lane), down(gradients_, keys, lane), load(totals.maxima + lane),
                            load(totals.sums + lane), load(totals.others + lane), dropout, positions_down(keys, lane));
      }
      pass_through_modifier(keys);
      main_loop_.mix(keys.heads, keys.span.count, gradients_, work_.head_size, dheads_);
      if (work_.dmask.data != nullptr)
        main_loop_.put_transposed(gradients_, keys.span, scores_.data, main_loop_.matrix(work_.dmask));
    });
    release_scaled(work_.dquery);
  }

  void key_gradients() {
    const Span& keys = main_loop_.held;
    const auto dropout = body_.dropout_of(main_loop_.head);
    const StripWalk along{ceil_div(keys.count, width)};
    main_loop_.hold(work_.key, work_.head_size, heads_);
    main_loop_.hold(work_.value, work_.value_size, values_);
    main_loop_.clear(dheads_, work_.head_size);
    main_loop_.clear(dvalues_, work_.value_size);

    main_loop_.for_each_tile(body_.causal ? keys.first : 0, work_.scores.rows(), [&](const Streamed& queries) {
      score(queries);
      main_loop_.correlate(queries.values, queries.span.count, values_, work_.value_size, gradients_);
      for (Index row = 0; row < queries.span.count; ++row) {
        const auto total = [&](Index which) { return Floats(read(queries.totals.at(which, 0) + row)); };
        const LaneCounter positions{count_from((queries.span.first + row) * work_.scores.columns() + keys.first),
                                    width};
        Body::differentiate(make_row(along, Strip{scores_.at(row, 0), width}),
                            make_row(along, Strip{gradients_.at(row, 0), width}), total(0), total(1), total(2), dropout,
                            make_row(along, positions));
      }
      pass_through_modifier(queries);
      main_loop_.mix(queries.values, queries.span.count, scores_, work_.value_size, dvalues_);
      main_loop_.mix(queries.heads, queries.span.count, gradients_, work_.head_size, dheads_);
    });
    main_loop_.release(dvalues_, work_.value_size, main_loop_.matrix(work_.dvalue));
    release_scaled(work_.dkey);
  }

  Floats modified(Floats score, [[maybe_unused]] const Streamed& tile, [[maybe_unused]] Index row,
                  [[maybe_unused]] Index lane) const {
    if constexpr (Body::modifies) {
      const Floats held = make_floats([&](Index i) { return static_cast<float>(main_loop_.held.first + lane + i); });
      const Floats streamed = static_cast<float>(tile.span.first + row);
      const Floats query = main_loop_.holds_keys() ? streamed : held, key = main_loop_.holds_keys() ? held : streamed;
      if (slopes_.data == nullptr) return body_.modify(score, main_loop_.head % work_.heads, query, key);
      const auto both = body_.modify_with_slope(score, main_loop_.head % work_.heads, query, key);
      store(slopes_.at(row, lane), both.slope);
      return both.value;
    } else {
      return score;
    }
  }

  void pass_through_modifier(const Streamed& tile) const {
    main_loop_.change(gradients_, Body::modifies ? tile.span.count : 0, [&](Floats gradient, Index row, Index lane) {
      return Body::through_slope(gradient, load(slopes_.at(row, lane)));
    });
  }

  void score(const Streamed& tile) const {
    const Span& held = main_loop_.held;
    main_loop_.correlate(tile.heads, tile.span.count, heads_, work_.head_size, scores_);
    main_loop_.change(scores_, tile.span.count, [&](Floats product, Index row, Index lane) {
      const Floats score = modified(product * body_.scale, tile, row, lane);
      if (work_.mask_kind == MaskKind::none) return score;
      const Floats mask =
          make_floats([&](Index i) { return read(tile.mask.at(row, std::min(lane + i, held.count - 1))); });
      return score + (work_.mask_kind == MaskKind::boolean ? Body::bias_of_flags(mask) : mask);
    });
    const Span queries = main_loop_.holds_keys() ? tile.span : held, keys = main_loop_.holds_keys() ? held : tile.span;
    if (body_.visible_keys(queries.first + 1, keys.end()) == keys.end()) return;
    for (Index lane = 0; lane < held.count; lane += width) {
      const Bits lanes = count_from(held.first + lane);
      const auto rows =
          make_row(StripWalk{tile.span.count}, LaneCounter{static_cast<std::uint32_t>(tile.span.first), 1});
      main_loop_.holds_keys() ? Body::causal_mask(down(scores_, tile, lane), rows, lanes)
                              : Body::causal_mask(down(scores_, tile, lane), lanes, rows);
    }
  }

  static Row<StripWalk, Strip> down(Matrix<float> scores, const Streamed& tile, Index lane) {
    return {{tile.span.count}, {scores.at(0, lane), scores.row_stride}};
  }

  // Returns each score's position in its head's matrix.
  Row<StripWalk, LaneCounter> positions_down(const Streamed& keys, Index lane) const {
    const Index length = work_.scores.columns();
    return {{keys.span.count}, {count_from((main_loop_.held.first + lane) * length + keys.span.first, length), 1}};
  }

  void release_scaled(const View& view) {
    main_loop_.change(dheads_, work_.head_size,
                      [&](Floats x, Index /*row*/, Index /*lane*/) { return x * body_.scale; });
    main_loop_.release(dheads_, work_.head_size, main_loop_.matrix(view));
  }

  const Body& body_;
  Arena arena_;
  MainLoop main_loop_;
  const AttentionBackwardWork& work_;
  Matrix<float> heads_, values_;  // held; in the forward pass the second is the result
  Matrix<float> scores_, gradients_, slopes_, dheads_, dvalues_;
};

template <class Body>
void attention(const Job& job) {
  const Share share = share_of_core(job.plan_as<AttentionPlan>().tasks(), job.groups);
  if (share.count == 0) return;
  AttentionSchedule<Body> schedule(job);
  for (Index number = 0; number < share.count; ++number) schedule.run(share[number]);
}

}  // namespace imbrex::tile::sunway
