// The `attention` schedule, a query at a time with all of its scores at once.
#pragma once

#include "imbrex/tile/checked/gemm.h"

namespace imbrex::tile::checked {

template <class Body>
class AttentionSchedule {
 public:
  AttentionSchedule(const Body& body, const AttentionWork& work) : body_(body), work_(work), shape_(work.scores) {}

  void forward() {
    Memory out(progress_, "the output", work_.out), statistics(progress_, "the statistics", work_.statistics);
    for_each_query([&](Index head, Index query) {
      float maximum = -infinity, sum = 0;
      Body::online_softmax_step(row(scores_), maximum, sum, body_.dropout_of(head), positions(query));
      write_row(out, head, query, mixed(value_, scores_), Body::inverse_sum(sum));
      statistics.write(statistics.offset(shape_, head, 0, query), maximum);
      statistics.write(statistics.offset(shape_, head, 1, query), sum);
    });
  }

  void backward(const AttentionBackwardWork& work) {
    Memory dquery(progress_, "dquery", work.dquery), dkey(progress_, "dkey", work.dkey);
    Memory dvalue(progress_, "dvalue", work.dvalue), dmask(progress_, "dmask", work.dmask);
    Checked out, dout, statistics;
    std::vector<std::vector<double>> dkeys, dvalues;
    for_each_query([&](Index head, Index query) {
      if (query == 0) {
        out = matrix("the output", work.out, head, shape_.rows(), work.value_size);
        dout = matrix("dout", work.dout, head, shape_.rows(), work.value_size);
        statistics = matrix("the statistics", work.statistics, head, 2, shape_.rows());
        dkeys.assign(shape_.columns(), std::vector<double>(work.head_size));
        dvalues.assign(shape_.columns(), std::vector<double>(work.value_size));
      }
      gradients_.poison();
      for (Index key = 0; key < visible_; ++key) gradients_.write(key, dot(dout, query, value_, key));
      Body::differentiate(row(scores_), row(gradients_), static_cast<float>(statistics.row(0)[query]),
                          static_cast<float>(statistics.row(1)[query]), dot(dout, query, out, query),
                          body_.dropout_of(head), positions(query));
      if (Body::modifies) store(row(gradients_) = Body::through_slope(row(gradients_), row(slopes_)));
      write_row(dquery, head, query, mixed(key_, gradients_), body_.scale);
      for (Index key = 0; key < visible_; ++key) {
        query_.add_row_to(dkeys[key].data(), query, gradients_.read(key));
        dout.add_row_to(dvalues[key].data(), query, scores_.read(key));
        if (!dmask.is_absent()) dmask.write(dmask.offset(shape_, head, query, key), gradients_.read(key));
      }
      for (Index key = 0; query + 1 == shape_.rows() && key < shape_.columns(); ++key) {
        write_row(dkey, head, key, dkeys[key], body_.scale);
        write_row(dvalue, head, key, dvalues[key], 1);
      }
    });
  }

 private:
  Checked matrix(const char* name, const View& view, Index head, Index rows, Index columns) const {
    return {Memory(progress_, name, view), shape_, head, rows, columns};
  }

  static float dot(const Checked& a, Index i, const Checked& b, Index j) {
    return static_cast<float>(std::inner_product(a.row(i), a.row(i + 1), b.row(j), 0.0));
  }

  template <class Visit>
  void for_each_query(Visit visit) {
    const bool has_flags = work_.mask_kind == MaskKind::boolean;
    const Memory mask(progress_, "the mask", work_.mask, Memory::Starts::written, has_flags ? 1 : 0);
    for_each_row(progress_, shape_, [&](Index head, Index query) {
      if (query == 0) {
        query_ = matrix("the query", work_.query, head, shape_.rows(), work_.head_size);
        key_ = matrix("the key", work_.key, head, shape_.columns(), work_.head_size);
        value_ = matrix("the value", work_.value, head, shape_.columns(), work_.value_size);
      }
      visible_ = body_.visible_keys(query + 1, shape_.columns());
      scores_.poison();
      slopes_.poison();
      for (Index key = 0; key < visible_; ++key) {
        const Index at = mask.offset(shape_, head, query, key);
        const float bias = mask.is_absent() ? 0.F
                           : has_flags      ? Body::bias_of_flags(static_cast<float>(mask.read<std::uint8_t>(at)))
                                            : mask.read(at);
        scores_.write(key, score(head, query, key) + bias);
      }
      visit(head, query);
    });
  }

  float score([[maybe_unused]] Index head, Index query, Index key) {
    const float plain = dot(query_, query, key_, key) * body_.scale;
    if constexpr (Body::modifies) {
      const auto both =
          body_.modify_with_slope(plain, head % work_.heads, static_cast<float>(query), static_cast<float>(key));
      slopes_.write(key, both.slope);
      return both.value;
    } else {
      return plain;
    }
  }

  Row<RowWalk, Line<>> row(Memory& memory) const { return {{visible_}, {&memory, 0, 1, visible_}}; }

  Row<RowWalk, Counter> positions(Index query) const {
    return {{visible_}, {static_cast<std::uint32_t>(query * shape_.columns()), 1}};
  }

  std::vector<double> mixed(const Checked& rows, const Memory& weights) const {
    std::vector<double> sums(rows.columns);
    for (Index key = 0; key < visible_; ++key) rows.add_row_to(sums.data(), key, weights.read(key));
    return sums;
  }

  void write_row(Memory& to, Index head, Index row, const std::vector<double>& values, float factor) const {
    Index column = 0;
    for (const double x : values) to.write(to.offset(shape_, head, row, column++), static_cast<float>(x * factor));
  }

  const Body& body_;
  const AttentionWork& work_;
  const Shape& shape_;
  Progress progress_{name_of<Body>()};
  Checked query_, key_, value_;
  Index visible_ = 0;
  Memory scores_{progress_, "the scores", shape_.columns()}, gradients_{progress_, "the gradients", shape_.columns()};
  Memory slopes_{progress_, "the slopes", shape_.columns()};
};

}  // namespace imbrex::tile::checked
