// Attention's backward pass on Hopper, in five products. A block holds 128 keys and their gradients, and the queries
// stream past, so its scores are transposed. TMA adds its part of the queries' gradient to the other blocks', in
// whatever order they come.
#pragma once

#include "imbrex/tile/cuda/hopper/query_blocks.cuh"
#include "imbrex/tile/cuda/sides.cuh"

namespace imbrex::tile::cuda {

template <class Variant, class Body>
struct HopperAttentionBackwardKernel : WarpSpecialised {
  using T = typename Variant::Element;
  using Blocks = QueryBlocks<Variant::size>;
  using Rule = WarpScores<Variant, true, Body>;
  static constexpr unsigned held = attention_rows, streamed = Blocks::rows, stages = 2, score_tiles = streamed / 8;
  static constexpr unsigned held_bytes = held * Variant::row_bytes, streamed_bytes = streamed * Variant::row_bytes;
  static constexpr unsigned dscores_bytes = held * streamed * unsigned{sizeof(T)};
  static constexpr unsigned constant_bytes = Blocks::constant_floats * sizeof(float);
  static constexpr unsigned stages_at = 2 * held_bytes, dscores_at = stages_at + stages * 2 * streamed_bytes;
  static constexpr unsigned buffers_at = dscores_at + 2 * dscores_bytes;
  static constexpr unsigned constants_at = buffers_at + consumer_warps * StoreBuffer::bytes;

  Boxes key, value, query, dout;
  TileStore dkey, dvalue;
  Body body;
  AttentionWork work;
  View packed_mask;
  Blocks blocks;

  struct Pipelines {
    Pipeline<stages> queries{AlignedShared::barriers()};
    Pipeline<1> keys{AlignedShared::barriers() + Pipeline<stages>::barriers};
  };

  // The scores' weights and gradients, as left operands.
  struct Packed {
    Words<4> weights[score_tiles / 2], gradients[score_tiles / 2];
  };

  Grid grid() const {
    return {work.scores.batch() * key_blocks(), most_threads,
            AlignedShared::overhead + constants_at + stages * constant_bytes};
  }

  IMBREX_DEVICE void operator()() const {
    const Pipelines pipelines;
    if (thread_number() == 0) {
      pipelines.queries.init(consumer_warps);
      pipelines.keys.init(consumer_warps);
    }
    sync_block();
    take_roles<24>([&] { produce(pipelines); },
                   [&](unsigned consumer) IMBREX_INLINED { consume(pipelines, consumer); });
  }

  IMBREX_KERNEL unsigned key_blocks() const { return ceil_div(work.scores.columns(), held); }
  IMBREX_DEVICE unsigned head() const { return static_cast<unsigned>(block_number()) / key_blocks(); }
  IMBREX_DEVICE unsigned first_key() const { return static_cast<unsigned>(block_number()) % key_blocks() * held; }
  IMBREX_DEVICE unsigned first_step() const { return body.causal ? first_key() / streamed : 0; }

  IMBREX_DEVICE static BoxTile keys() { return Variant::tile(0, held); }
  IMBREX_DEVICE static BoxTile values() { return Variant::tile(held_bytes, held); }
  IMBREX_DEVICE static BoxTile queries(unsigned stage) {
    return Variant::tile(stages_at + 2 * stage * streamed_bytes, streamed);
  }
  IMBREX_DEVICE static BoxTile douts(unsigned stage) {
    return Variant::tile(stages_at + (2 * stage + 1) * streamed_bytes, streamed);
  }
  IMBREX_DEVICE static BoxTile dscores(unsigned stage) {
    return {AlignedShared::tiles(dscores_at + stage * dscores_bytes), held, streamed / BoxTile::panel_columns};
  }
  IMBREX_DEVICE static float* constants(unsigned stage) {
    return reinterpret_cast<float*>(AlignedShared::tiles(constants_at + stage * constant_bytes));
  }

  IMBREX_DEVICE void produce(Pipelines pipelines) const {
    pipelines.keys.fill(2 * held_bytes, [&](unsigned /*stage*/, Barrier* full) {
      key.load(keys(), key.coordinates({head(), first_key(), 0}), full);
      value.load(values(), value.coordinates({head(), first_key(), 0}), full);
    });
    Coordinates of_query = query.coordinates({head(), 0, 0}), of_dout = dout.coordinates({head(), 0, 0});
    IMBREX_NO_UNROLL
    for (unsigned step = first_step(); step < blocks.per_head; ++step) {
      pipelines.queries.fill(2 * streamed_bytes + constant_bytes, [&](unsigned stage, Barrier* full) {
        of_query.at[1] = of_dout.at[1] = static_cast<int>(step * streamed);
        query.load(queries(stage), of_query, full);
        dout.load(douts(stage), of_dout, full);
        load_bytes(constants(stage), blocks.constants_of(head() * blocks.per_head + step), constant_bytes, full);
      });
    }
  }

  IMBREX_DEVICE void consume(Pipelines pipelines, unsigned consumer) const {
    const unsigned warp = warp_number() - group_warps, warp_key = first_key() + 16 * warp;
    StoreBuffer buffer(AlignedShared::tiles(buffers_at + warp * StoreBuffer::bytes));
    const Rule rule(body, work, packed_mask, head(), warp_key);
    const unsigned first_block = head() * blocks.per_head;
    Accumulator key_sums[Variant::size / 8] = {}, value_sums[Variant::size / 8] = {};

    pipelines.keys.wait_until_full();
    IMBREX_NO_UNROLL
    for (unsigned step = first_step(); step < blocks.per_head; ++step, pipelines.queries.advance()) {
      const unsigned stage = pipelines.queries.stage();
      Accumulator scores[score_tiles], gradients[score_tiles], query_sums[8];
      Packed packed;
      pipelines.queries.wait_until_full();
      Variant::start_scores(scores, keys(), consumer, queries(stage));
      Variant::start_scores(gradients, values(), consumer, douts(stage));
      differentiate(rule, scores, gradients, {step * streamed, warp_key}, constants(stage), packed);
      Variant::start_mix(value_sums, packed.weights, douts(stage));

      // The queries' gradient sums over the keys of both consumers.
      IMBREX_UNROLL
      for (unsigned k = 0; k < score_tiles / 2; ++k)
        store_fragment(dscores(stage), 16 * warp, 16 * k, packed.gradients[k]);
      fence_proxy();
      sync_some(1, consumer_threads);
      start_query_gradient(query_sums, dscores(stage), consumer);
      Variant::start_mix(key_sums, packed.gradients, queries(stage));
      wait_for_products<1>();
      pin_all(query_sums);
      pin_all(packed.weights);
      add_query_gradient(query_sums, blocks.gradient_of(first_block + step, warp), buffer);
      wait_for_products<0>();
      pin_all(key_sums);
      pin_all(value_sums);
      pin_all(packed.gradients);
      pipelines.queries.release();
    }
    buffer.whole();
    scale_rows(key_sums, {body.scale, body.scale});
    dvalue.store_half_or_float<T>(value_sums, {head(), warp_key, 0}, buffer);
    dkey.store_half_or_float<T>(key_sums, {head(), warp_key, 0}, buffer);
    buffer.whole();
  }

  // Masks and a modifier's slopes take registers.
  static constexpr unsigned tiles_at_once = Variant::is_plain ? score_tiles : Body::modifies ? 2 : 8;

  // Both products are in flight, and the exponentials run beside the second.
  IMBREX_DEVICE void differentiate(const Rule& rule, Accumulator (&scores)[score_tiles],
                                   Accumulator (&gradients)[score_tiles], Pair<unsigned> corner, const float* constants,
                                   Packed& packed) const {
    constexpr unsigned tiles = tiles_at_once;
    wait_for_products<1>();
    pin_all(scores);
    IMBREX_UNROLL
    for (unsigned first = 0; first < score_tiles; first += tiles) {
      Accumulator slopes[tiles] = {};
      rule.template prepare<tiles>(scores + first, corner.first + 8 * first, slopes);
      IMBREX_UNROLL
      for (unsigned j = first; j < first + tiles; ++j) to_probabilities(scores[j], constants, j, rule.exponential());
      if (first == 0) {
        pin_all(scores);
        end_basic_block();
        wait_for_products<0>();
        pin_all(gradients);
      }
      const auto with_dropout = [&](auto dropout) IMBREX_INLINED {
        IMBREX_UNROLL
        for (unsigned j = first; j < first + tiles; ++j) {
          const auto dots = of_own_queries(constants + Blocks::out_dot_dout, j);
          IMBREX_UNROLL
          for (int i = 0; i < 4; ++i) {
            float& gradient = gradients[j].at[i];
            const auto score = make_row(OneScore{}, &scores[j].at[i]);
            const Counter position =
                dropout_position(work, corner.first + 8 * j + column_of_sum(i), corner.second + row_of_sum(i));
            Body::through_softmax(score, score, make_row(OneScore{}, &gradient), dots.at[i % 2], dropout,
                                  make_row(OneScore{}, position));
            if (Body::modifies) gradient = Body::through_slope(gradient, slopes[j - first].at[i]);
          }
          if (j % 2 == 0) continue;
          packed.weights[j / 2] = accumulator_as_a<HalfAtom<T>>(&scores[j - 1]);
          packed.gradients[j / 2] = accumulator_as_a<HalfAtom<T>>(&gradients[j - 1]);
        }
      };
      rule.dropout().drops() ? with_dropout(rule.dropout()) : with_dropout(Rule::no_dropout());
    }
  }

  IMBREX_DEVICE static void to_probabilities(Accumulator& scores, const float* constants, unsigned tile,
                                             FastExp exponential) {
    const auto shifts = of_own_queries(constants + Blocks::shift, tile);
    const auto inverse_sums = of_own_queries(constants + Blocks::inverse_sum, tile);
    IMBREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto score = make_row(OneScore{}, &scores.at[i]);
      store(score = Body::probabilities(score, shifts.at[i % 2], inverse_sums.at[i % 2], exponential));
    }
  }

  // Reads the values for the two columns that a thread has in a tile.
  IMBREX_DEVICE static Lanes<float, 2> of_own_queries(const float* by_query, unsigned tile) {
    const Words<2> words = read(reinterpret_cast<const Words<2>*>(by_query + (8 * tile + column_of_sum(0))));
    return make_lanes<2>([&](int i) { return from_bits(words.at[i]); });
  }

  IMBREX_DEVICE static void start_query_gradient(Accumulator (&sums)[8], BoxTile gradients, unsigned consumer) {
    fence_products();
    IMBREX_UNROLL
    for (unsigned k = 0; k < held; k += 16) {
      wgmma<true, true>(T{}, sums, describe<hopper>(gradients, false, Blocks::first_row(consumer), k),
                        describe<hopper>(keys(), false, Blocks::first_column(consumer), k), k > 0);
    }
    commit_products();
  }

  IMBREX_DEVICE static void add_query_gradient(const Accumulator (&sums)[8], float* total, const StoreBuffer& buffer) {
    auto* chunks = reinterpret_cast<Words<4>*>(buffer.whole());
    IMBREX_UNROLL
    for (unsigned j = 0; j < 8; ++j)
      write_floats(chunks + (j * warp_width + lane_number()), make_lanes<4>([&](int i) { return sums[j].at[i]; }));
    StoreBuffer::send([&] { add_floats(total, chunks, StoreBuffer::bytes); });
  }
};

// False if the problem is not for this kernel.
template <class Body>
bool hopper_attention_backward(const Context& context, const Body& body, const AttentionBackwardWork& work,
                               const Sides& sides) {
  if (context.is_deterministic || work.dmask.data != nullptr) return false;
  return with_hopper_variant(context, body, work, sides.format(), [&](auto variant) {
    using Variant = decltype(variant);
    using T = typename Variant::Element;
    using Blocks = QueryBlocks<Variant::size>;
    const Index queries = sides.queries.length, keys = sides.keys.length;
    const auto boxes = [&](const View& view, Index length, unsigned in_box) {
      return Boxes::of(view, work.scores, length, Variant::size, in_box);
    };
    const auto result = [&](const View& view, Index rows) {
      return attention_result(view, work, rows, sides.format());
    };
    const auto key = boxes(sides.keys.heads, keys, attention_rows),
               value = boxes(sides.keys.values, keys, attention_rows);
    const auto query = boxes(sides.queries.heads, queries, Blocks::rows);
    const auto dout = boxes(sides.queries.values, queries, Blocks::rows);
    const auto dquery = result(work.dquery, queries), dkey = result(work.dkey, keys),
               dvalue = result(work.dvalue, keys);
    if (!key || !value || !query || !dout || !dquery || !dkey || !dvalue) return false;

    Temporaries temporaries(context);
    const Index per_head = ceil_div(queries, Blocks::rows), count = work.scores.batch() * per_head;
    const Blocks blocks{static_cast<unsigned>(per_head), temporaries.take<float>(count * Blocks::constant_floats),
                        temporaries.take<float>(count * Blocks::rows * Variant::size)};
    const View mask = pack_mask<T, true, Body>(context, temporaries, work);
    launch(context, {count, consumer_threads}, QueryConstantsKernel<Variant::size, Body>{{}, blocks, work});
    const HopperAttentionBackwardKernel<Variant, Body> kernel{{},      *key, *value, *query, *dout, *dkey,
                                                              *dvalue, body, work,   mask,   blocks};
    launch(context, kernel.grid(), kernel);
    using Store = StoreQueryGradientKernel<T, Variant::size>;
    launch(context, {count, consumer_threads, Store::shared_bytes}, Store{{}, *dquery, blocks, body.scale});
    return true;
  });
}

}  // namespace imbrex::tile::cuda
