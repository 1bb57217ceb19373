// Attention's forward pass on Hopper, scheduled as in FlashAttention-3 (Shah et al., 2024). A block holds 128 queries,
// and takes 128 keys in a step. A consumer's softmax runs beside its own product with the last step's values, and then
// beside the other consumer's two products.
#pragma once

#include "imbrex/tile/cuda/hopper/attention_common.cuh"
#include "imbrex/tile/cuda/sides.cuh"

namespace imbrex::tile::cuda {

template <class Variant, class Body>
struct HopperAttentionKernel : WarpSpecialised {
  static constexpr unsigned side = attention_rows, stages = 2, tile_bytes = side * Variant::row_bytes;
  static constexpr unsigned keys_at = tile_bytes, values_at = keys_at + stages * tile_bytes;
  static constexpr unsigned buffers_at = values_at + stages * tile_bytes;

  Boxes query, key, value;
  TileStore out;
  Body body;
  AttentionWork work;
  View packed_mask;

  struct Pipelines {
    Pipeline<stages> keys{AlignedShared::barriers()}, values{AlignedShared::barriers() + Pipeline<stages>::barriers};
    Pipeline<1> queries{AlignedShared::barriers() + Index{2} * Pipeline<stages>::barriers};
  };

  struct Task {
    unsigned head, first_query, steps;
  };

  // Blocks stay, and load their next task during an epilogue. Causal tasks differ in length, so the hardware deals
  // those.
  Grid grid(const Context& context) const {
    return {body.causal ? tasks() : std::min<Index>(tasks(), multiprocessors(context)), most_threads,
            AlignedShared::overhead + buffers_at + consumer_warps * StoreBuffer::bytes};
  }

  IMBREX_DEVICE void operator()() const {
    const Pipelines pipelines;
    if (thread_number() == 0) {
      pipelines.queries.init(consumer_warps);
      pipelines.keys.init(consumer_warps);
      pipelines.values.init(consumer_warps);
    }
    sync_block();
    take_roles<40>([&] { produce(pipelines); },
                   [&](unsigned consumer) IMBREX_INLINED { consume(pipelines, consumer); });
  }

  IMBREX_KERNEL unsigned query_blocks() const { return ceil_div(work.scores.rows(), side); }
  IMBREX_KERNEL unsigned tasks() const { return work.scores.batch() * query_blocks(); }

  // A head's last queries come first: under a causal mask they take the longest.
  template <class Visit>
  IMBREX_DEVICE void for_each_task(Visit visit) const {
    const unsigned count = tasks();
    IMBREX_NO_UNROLL
    for (auto number = static_cast<unsigned>(block_number()); number < count; number += grid_blocks()) {
      const unsigned first_query = (query_blocks() - 1 - number % query_blocks()) * side;
      const Index keys = body.visible_keys(first_query + side, work.scores.columns());
      visit(Task{number / query_blocks(), first_query, static_cast<unsigned>(ceil_div(keys, side))});
    }
  }

  IMBREX_DEVICE static BoxTile tile(unsigned first, unsigned stage) {
    return Variant::tile(first + stage * tile_bytes, side);
  }

  // Values follow one step behind the keys, as they are used.
  IMBREX_DEVICE void produce(Pipelines pipelines) const {
    for_each_task([&](Task task) {
      const auto fill = [](auto& pipeline, unsigned first, const Boxes& boxes, Coordinates& from) {
        pipeline.fill(tile_bytes, [&](unsigned stage, Barrier* full) { boxes.load(tile(first, stage), from, full); });
        from.at[1] += side;
      };
      Coordinates queries = query.coordinates({task.head, task.first_query, 0});
      fill(pipelines.queries, 0, query, queries);
      Coordinates keys = key.coordinates({task.head, 0, 0}), values = value.coordinates({task.head, 0, 0});
      IMBREX_NO_UNROLL
      for (unsigned step = 0; step <= task.steps; ++step) {
        if (step < task.steps) fill(pipelines.keys, keys_at, key, keys);
        if (step > 0) fill(pipelines.values, values_at, value, values);
      }
    });
  }

  IMBREX_DEVICE void consume(Pipelines pipelines, unsigned consumer) const {
    StoreBuffer buffer(AlignedShared::tiles(buffers_at + (warp_number() - group_warps) * StoreBuffer::bytes));
    const PingPong turns(consumer);
    for_each_task([&](Task task) IMBREX_INLINED { attend(task, pipelines, consumer, turns, buffer); });
    turns.finish(0);
    buffer.whole();
  }

  IMBREX_DEVICE void attend(Task task, Pipelines& pipelines, unsigned consumer, PingPong turns,
                            StoreBuffer& buffer) const {
    const unsigned first_query = task.first_query + 64 * consumer + row_in_group();
    const WarpScores<Variant, false, Body> rule(body, work, packed_mask, task.head, first_query);
    OnlineSoftmax<Body> softmax(work, task.head, first_query);
    Accumulator scores[side / 8], mixed[Variant::size / 8] = {};
    Words<4> weights[side / 16];

    const auto start_scores = [&]() IMBREX_INLINED {
      pipelines.keys.wait_until_full();
      turns.take_turn();
      Variant::start_scores(scores, tile(0, 0), consumer, tile(keys_at, pipelines.keys.stage()));
    };
    const auto take_softmax = [&](unsigned step) IMBREX_INLINED {
      pin_all(scores);
      pipelines.keys.release();
      pipelines.keys.advance();
      rule.template prepare<side / 8>(scores, step * side);
      return softmax.step(scores, step * side, rule.dropout(), rule.exponential());
    };
    const auto pack_weights = [&]() IMBREX_INLINED {
      IMBREX_UNROLL
      for (std::size_t k = 0; k < side / 16; ++k)
        weights[k] = accumulator_as_a<HalfAtom<typename Variant::Element>>(&scores[2 * k]);
    };
    const auto start_mix = [&]() IMBREX_INLINED {
      pipelines.values.wait_until_full();
      Variant::start_mix(mixed, weights, tile(values_at, pipelines.values.stage()));
    };
    const auto finish_mix = [&]() IMBREX_INLINED {
      wait_for_products<0>();
      pin_all(mixed);
      pin_all(weights);
      pipelines.values.release();
      pipelines.values.advance();
    };

    pipelines.queries.wait_until_full();
    start_scores();
    turns.pass_turn();
    wait_for_products<0>();
    take_softmax(0);
    pack_weights();
    IMBREX_NO_UNROLL
    for (unsigned step = 1; step < task.steps; ++step) {
      start_scores();
      start_mix();
      turns.pass_turn();
      wait_for_products<1>();
      const Pair<float> rescale = take_softmax(step);
      pin_all(scores);
      end_basic_block();
      finish_mix();
      pack_weights();
      scale_rows(mixed, rescale);
    }
    pipelines.queries.release();
    pipelines.queries.advance();
    start_mix();
    finish_mix();
    scale_rows(mixed, softmax.inverse_sums());
    out.store_half_or_float<typename Variant::Element>(mixed, {task.head, first_query, 0}, buffer);
    softmax.write_statistics(rule.folded_scale());
  }
};

// False if the problem is not for this kernel.
template <class Body>
bool hopper_attention(const Context& context, const Body& body, const AttentionWork& work, const Sides& sides) {
  return with_hopper_variant(context, body, work, sides.format(), [&](auto variant) {
    using Variant = decltype(variant);
    const auto boxes = [&](const View& view, Index rows) {
      return Boxes::of(view, work.scores, rows, Variant::size, attention_rows);
    };
    const auto query = boxes(sides.queries.heads, sides.queries.length);
    const auto key = boxes(sides.keys.heads, sides.keys.length), value = boxes(sides.keys.values, sides.keys.length);
    const auto out = attention_result(work.out, work, sides.queries.length, sides.format());
    if (!query || !key || !value || !out) return false;
    Temporaries temporaries(context);
    const View mask = pack_mask<typename Variant::Element, false, Body>(context, temporaries, work);
    const HopperAttentionKernel<Variant, Body> kernel{{}, *query, *key, *value, *out, body, work, mask};
    launch(context, kernel.grid(context), kernel);
    return true;
  });
}

}  // namespace imbrex::tile::cuda
