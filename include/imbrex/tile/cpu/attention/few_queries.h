// The `attention` schedule for the few queries of decoding, whose time goes into reading the KV cache.
//
// The heads that share keys and values form a group, and read them once. Scores have one key to a lane. A group's
// visible keys are cut into parts, and a task computes the softmax and the mixture of values for one part. Whichever
// worker finishes a group's last part joins them all in their order, so threads change no bit.
#pragma once

#include "imbrex/tile/cpu/attention/few_queries_products.h"
#include "imbrex/tile/cpu/attention/split_keys.h"
#include "imbrex/tile/cpu/attention/workers.h"

namespace imbrex::tile::cpu {

// Says whether this schedule takes the work. More queries fill the lanes of the general one, which also needs no sums
// across lanes for a short sequence that attends to itself.
template <class Body>
bool has_few_queries(const Body& body, const AttentionWork& work) {
  if (body.causal || body.dropout_probability > 0 || body.modifier.run != nullptr || work.sequences != nullptr)
    return false;
  const Index queries = work.scores.rows();
  return queries == 1 || (queries <= std::max(width, 8) && work.scores.columns() >= 8 * queries);
}

template <class Body>
class alignas(64) FewQueriesWorker {
 public:
  FewQueriesWorker(ScratchCutter& scratch, const Body& body, const AttentionWork& work, const SplitKeys<Body>& split)
      : body_(body),
        work_(work),
        split_(split),
        group_(work, 0),
        no_dropout_(body.dropout_of(0)),
        queries_(scratch.take_rows(split.rows, work.head_size)),
        scores_(scratch.take_rows(split.rows, split.part_keys + line_floats)),
        staged_(scratch.take_rows(is_read_in_place() ? 0 : split.part_keys, longer_size())),
        zeros_(scratch.take(longer_size())),
        bias_(scratch.take(work.mask_kind == MaskKind::none ? 0 : split.part_keys)),
        factors_(scratch.take(split.most_parts)) {}

  void attend(Index group, Index part) {
    if (part >= split_.parts_of(group)) return;
    if (std::exchange(group_number_, group) != group) start_group(group);
    const Span keys = group_.visible_among<Body>(split_.keys_of(group, part));
    const PartialAttention partial = split_.partial(group, part);
    const AnyMatrix values = group_.values().from(keys.first, 0);
    compute_scores(group_.keys().from(keys.first, 0), keys.count, values);
    if (work_.mask_kind == MaskKind::boolean) add_mask<std::uint8_t>(keys);
    if (work_.mask_kind == MaskKind::additive) add_mask<float>(keys);
    for (Index row = 0; row < split_.rows; ++row)
      softmax(scores_.at(row, 0), keys.count, partial.maxima[row], partial.sums[row]);
    mix_values(values, keys.count, keys_after(group, part), partial.mixed);
    if (split_.finish_part(group)) join_parts(group);
  }

  // Says whether some query found no ordinary score. The keys that only the lowest float hides then count for it.
  bool has_skipped_too_much() const { return has_skipped_too_much_; }

 private:
  Index longer_size() const { return round_up(std::max(work_.head_size, work_.value_size), width); }

  bool is_read_in_place() const {
    return has_whole_vectors(group_.keys(), work_.head_size, work_.key.format) &&
           has_whole_vectors(group_.values(), work_.value_size, work_.value.format);
  }

  void start_group(Index number) {
    group_ = QueryGroup(work_, number);
    std::fill_n(zeros_, longer_size(), 0.F);
    group_.for_each_head(work_.query, [&](Index row, AnyMatrix head) {
      stage(head, work_.scores.rows(), work_.head_size, queries_.at(row, 0), queries_.row_stride);
    });
    for (Index row = 0; row < split_.rows; ++row) {
      for (Index feature = 0; feature < work_.head_size; feature += width)
        store(queries_.at(row, feature), load(queries_.at(row, feature)) * body_.scale);
    }
  }

  // Returns the keys with which the next task starts, since this worker is likely to get it.
  AnyMatrix keys_after(Index group, Index part) const {
    if (part + 1 < split_.parts_of(group)) return group_.keys().from(split_.keys_of(group, part + 1).first, 0);
    if (group + 1 == split_.groups) return group_.keys();
    return QueryGroup(work_, group + 1).keys().from(split_.keys_of(group + 1, 0).first, 0);
  }

  // Calls use(place among the scores, StreamBlock, first row, rows) for each register tile of each block.
  template <class Use>
  void for_each_tile(AnyMatrix rows, Index count, Index size, AnyMatrix afterwards, Use use) const {
    if (!has_whole_vectors(rows, size, rows.format)) rows = any(copy_rows(rows, count, size, staged_));
    with_elements(rows, [&](auto typed) {
      using T = std::remove_pointer_t<decltype(typed.data)>;
      for_each_stream_block<T>(
          typed, count, round_up(size, width), afterwards.data, zeros_, [&](Index place, const StreamBlock<T>& block) {
            for_each_row_tile(split_.rows, [&](Index row, auto tile_rows) { use(place, block, row, tile_rows); });
          });
    });
  }

  void compute_scores(AnyMatrix keys, Index count, AnyMatrix afterwards) const {
    for_each_tile(keys, count, work_.head_size, afterwards, [&](Index place, const auto& block, Index row, auto rows) {
      score_keys<decltype(rows)::value>(queries_.from(row, 0), block, scores_.at(row, place), scores_.row_stride);
    });
  }

  void mix_values(AnyMatrix values, Index count, AnyMatrix afterwards, Matrix<float> mixed) const {
    clear_rows(mixed, split_.rows, mixed.row_stride);
    // The zeros that fill up the last step need weights that are finite.
    for (Index row = 0; row < split_.rows; ++row) store(scores_.at(row, count), 0.F);
    for_each_tile(values, count, work_.value_size, afterwards,
                  [&](Index place, const auto& block, Index row, auto rows) {
                    add_weighted_values<decltype(rows)::value>(scores_.at(row, place), scores_.row_stride, block,
                                                               mixed.from(row, 0));
                  });
  }

  template <class T>
  IMBREX_FLATTEN void add_mask(Span keys) const {
    const RowWalk walk{keys.count};
    const T* last_row = nullptr;
    group_.for_each_mask_row<T>([&](Index row, Matrix<const T> mask) {
      if (std::exchange(last_row, mask.data) != mask.data)
        for_each_key_in_step_order(keys.count,
                                   [&](Index place, Index key) { bias_[place] = *mask.at(0, keys.first + key); });
      const auto scores = make_row(walk, scores_.at(row, 0)), bias = make_row(walk, bias_);
      std::is_same_v<T, float> ? store(scores += bias) : store(scores += Body::bias_of_flags(bias));
    });
  }

  // Turns scores into weights relative to their maximum.
  [[gnu::noinline]] IMBREX_FLATTEN void softmax(float* scores, Index count, float& maximum, float& sum) const {
    maximum = -infinity, sum = 0;
    const RowWalk walk{count};
    Body::online_softmax_step(make_row(walk, scores), maximum, sum, no_dropout_, make_row(walk, Counter{0, 1}));
  }

  // Leaves each row's result in the first part. The parts' weights are a softmax of their maxima.
  void join_parts(Index group) {
    const Index parts = split_.parts_of(group);
    const PartialAttention total = split_.partial(group, 0);
    for (Index row = 0; parts > 1 && row < split_.rows; ++row) {
      for (Index part = 0; part < parts; ++part) factors_[part] = split_.partial(group, part).maxima[row];
      float sum = 0;
      softmax(factors_, parts, total.maxima[row], sum);
      total.sums[row] *= factors_[0];
      for (Index part = 1; part < parts; ++part)
        total.sums[row] += factors_[part] * split_.partial(group, part).sums[row];
      for (Index column = 0; column < work_.value_size; column += width) {
        Floats mixed = 0.F;
        for (Index part = 0; part < parts; ++part)
          mixed = fma(load(split_.partial(group, part).mixed.at(row, column)), Floats(factors_[part]), mixed);
        store(total.mixed.at(row, column), mixed);
      }
    }
    write_results(total);
  }

  void write_results(const PartialAttention& total) {
    const Index queries = work_.scores.rows();
    group_.for_each_head(work_.out, [&](Index first, AnyMatrix out) {
      write_rows(total.mixed.from(first, 0), queries, work_.value_size, out,
                 [sums = total.sums + first](Index row) { return Body::inverse_sum(sums[row]); });
    });
    group_.for_each_head(work_.statistics, [&](Index first, AnyMatrix head) {
      for (Index query = 0; query < queries; ++query) {
        const float maximum = total.maxima[first + query];
        *head.as<float>().at(0, query) = maximum;
        *head.as<float>().at(1, query) = total.sums[first + query];
        has_skipped_too_much_ |= work_.mask_kind == MaskKind::additive && maximum <= Body::least_ordinary_score;
      }
    });
  }

  const Body& body_;
  const AttentionWork& work_;
  const SplitKeys<Body>& split_;
  QueryGroup group_;
  decltype(body_.dropout_of(0)) no_dropout_;
  Index group_number_ = -1;
  Matrix<float> queries_, scores_, staged_;
  float *zeros_, *bias_, *factors_;
  bool has_skipped_too_much_ = false;
};

// Returns false if the general schedule has to compute the results after all.
template <class Body>
bool attend_few_queries(const Context& context, const Body& body, const AttentionWork& work) {
  Temporaries temporaries(context);
  const SplitKeys<Body> split(temporaries, work);
  const Index tasks = split.groups * split.most_parts;
  // Reading an element from memory costs about as much as four multiply-adds with it.
  const Index cost = split.visible_keys * (work.head_size + work.value_size) * (4 + split.rows) / 8;
  const int count = workers_for(context, tasks, cost);
  auto* workers = make_workers<FewQueriesWorker<Body>>(temporaries, count, body, work, split);
  for_each_task(context, tasks, count, [&](Index task, int worker) {
    workers[worker].attend(task / split.most_parts, task % split.most_parts);
  });
  return std::none_of(workers, workers + count, [](const auto& worker) { return worker.has_skipped_too_much(); });
}

}  // namespace imbrex::tile::cpu
