// Computes attention's matmuls in fp32. Only the queries' side is transposed.
#pragma once

#include "imbrex/tile/cpu/attention/products.h"
#include "imbrex/tile/cpu/attention/register_tile.h"
#include "imbrex/tile/cpu/attention/token_rows.h"
#include "imbrex/tile/cpu/attention/workers.h"

namespace imbrex::tile::cpu {

// Says whether a head's keys or values are few enough that a dense copy stays in L2 beside its other operands.
inline bool is_small_head(Index keys, Index size) { return keys * size * 8 <= isa::usual_l2_bytes; }

class FloatProducts final : public AttentionProducts {
 public:
  FloatProducts(ScratchCutter& scratch, const AttentionPass& pass)
      : pass_(pass),
        key_(scratch, pass, pass.work.key, pass.work.head_size),
        value_(scratch, pass, pass.work.value, pass.work.value_size),
        query_(scratch, pass.work.head_size),
        dout_(scratch, pass.is_backward() ? pass.work.value_size : 0),
        out_(scratch, dout_.size) {}

  void start_head(const Head& head) {
    key_.take(head, pass_.work.key);
    value_.take(head, pass_.work.value);
  }

  void start_queries(const Head& head, Span queries, float* out_dot_dout) override {
    const Floats scale = pass_.scale;
    query_.take(head.rows(pass_.work.query), queries, pass_.is_backward());
    transpose_to_tile(query_.rows, queries.count, query_.size, query_.tile, [scale](Floats x) { return x * scale; });
    if (!pass_.is_backward()) return;
    dout_.take(head.rows(*pass_.dout), queries, true);
    transpose_to_tile(dout_.rows, queries.count, dout_.size, dout_.tile);
    out_.take(head.rows(pass_.work.out), queries, false);
    transpose_to_tile(out_.rows, queries.count, out_.size, out_.tile);
    for (Index lane = 0; lane < queries.count; lane += width) {
      // This is the register tile's own chain, so that a query with one key gets a gradient of exactly zero.
      Floats dot = 0.F;
      for (Index at = lane; at < out_.size * tile_stride; at += tile_stride)
        dot = fma(load(out_.tile + at), load(dout_.tile + at), dot);
      store(out_dot_dout + lane, dot);
    }
  }

  void compute_scores(const Staircase& part, float* tile, Prefetcher& prefetcher) override {
    fill(part, key_, query_, tile, prefetcher);
  }

  void compute_weight_gradients(const Staircase& part, float* tile, Prefetcher& prefetcher) override {
    fill(part, value_, dout_, tile, prefetcher);
  }

  void add_to_queries(const Staircase& part, float* tile, Matrix<float> sums, Prefetcher& prefetcher) override {
    const KeyRows& mixed = pass_.is_backward() ? key_ : value_;
    part.for_each_run_of_queries([&](Span lanes, Index keys) {
      multiply_words<FloatUnit, SumOver::keys>({tile + lanes.first, mixed.rows.at(part.keys.first, 0),
                                                mixed.rows.row_stride, sums.from(lanes.first, 0), keys},
                                               lanes.count, mixed.size, prefetcher);
    });
  }

  void add_to_keys(const Staircase& part, const float* weights, const float* dscores, Matrix<float> dvalue,
                   Matrix<float> dkey, Prefetcher& prefetcher) override {
    const auto add = [&](const float* tile, const QueryRows& mixed, Matrix<float> sums) {
      part.for_each_run_of_keys([&](Span keys, Index lane) {
        multiply_words<FloatUnit, SumOver::queries>(
            {tile + keys.first * tile_stride + lane, mixed.rows.at(lane, 0), mixed.rows.row_stride,
             sums.from(keys.first, 0), part.queries.count - lane},
            keys.count, mixed.size, prefetcher);
      });
    };
    add(weights, dout_, dvalue);
    add(dscores, query_, dkey);
  }

  void look_ahead_to(Span keys, Prefetcher& prefetcher) const override {
    for (const KeyRows* each : {&value_, &key_})
      prefetcher.add(any(each->rows.from(keys.first, 0)), keys.count, each->size);
  }

 private:
  // Holds a head's keys or values. It copies them if it must, or if rows that lie far apart are read many times, since
  // they would fall into a few of the cache's sets.
  struct KeyRows {
    KeyRows(ScratchCutter& scratch, const AttentionPass& pass, const View& view, Index size) : size(size) {
      const Index keys = pass.most_keys;
      const bool pays = view.row_stride() != size && pass.most_queries > tile_queries && is_small_head(keys, size);
      is_copied = pays || !has_whole_vectors(view, size);
      buffer = scratch.take_rows(is_copied ? keys : 0, size);
    }

    void take(const Head& head, const View& view) {
      const AnyMatrix from = head.rows(view);
      if (source.is_repeated(from, head.keys)) return;
      rows = is_copied ? copy_rows(from, head.keys, size, buffer) : from.as<const float>();
    }

    Index size;
    bool is_copied;
    Matrix<float> buffer;
    Matrix<const float> rows;
    LastRows source;
  };

  // Holds a block's rows of the queries, or of a tensor like them, and their transpose.
  struct QueryRows {
    QueryRows(ScratchCutter& scratch, Index size)
        : size(size),
          buffer(scratch.take_rows(tile_queries, size)),
          tile(scratch.take(buffer.row_stride * tile_stride)) {}

    void take(AnyMatrix all, Span queries, bool is_multiplied) {
      const AnyMatrix from = all.from(queries.first, 0);
      const bool pays = is_multiplied && from.row_stride != size;
      rows = (pays ? copy_rows : in_whole_vectors)(from, queries.count, size, buffer);
    }

    Index size;
    Matrix<float> buffer;
    float* tile;
    Matrix<const float> rows;
  };

  static void fill(const Staircase& part, const KeyRows& of_keys, const QueryRows& of_queries, float* tile,
                   Prefetcher& prefetcher) {
    part.for_each_run_of_keys([&](Span keys, Index lane) {
      multiply_words<FloatUnit, SumOver::features>({of_keys.rows.at(part.keys.first + keys.first, 0),
                                                    of_queries.tile + lane,
                                                    of_keys.rows.row_stride,
                                                    {tile + keys.first * tile_stride + lane, tile_stride, 1},
                                                    of_keys.size},
                                                   keys.count, part.queries.count - lane, prefetcher);
    });
  }

  const AttentionPass& pass_;
  KeyRows key_, value_;
  QueryRows query_, dout_, out_;
};

}  // namespace imbrex::tile::cpu
