// The management core's half of each schedule: it plans, takes the temporaries, and starts the compute cores.
#pragma once

#include <new>

#include "imbrex/tile/array.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/random.h"
#include "imbrex/tile/room.h"
#include "imbrex/tile/sunway/plans.h"

namespace imbrex::tile::sunway {

struct Settings {
  int groups = most_groups;
  bool double_buffers = true;  // off only to show what they gain
};

template <class... Views>
void require_floats(const Views&... views) {
  if (((views.format != Format::float32) || ...)) throw std::runtime_error("on Sunway, imbrex takes only float32");
}

// `Chip` has `settings()`, `number_of<Body>()`, `number_of_epilogue<Body>()` and `run(job)`.
template <class Chip>
class Schedules {
 public:
  template <class Body>
  static void map(const Context& context, const Body& body, const Work& work) {
    for (const View& view : work.operands) require_floats(view);
    launch(context, seeded(body, work.seed), plan_map(work));
  }

  template <class Body>
  static void rows(const Context& context, const Body& body, const Work& work) {
    for (const View& view : work.operands) require_floats(view);
    constexpr Roles roles = roles_of(typename Body::Operands{});
    RowsPlan plan = plan_rows(work, roles);
    Temporaries temporaries(context);
    for (int i = 0; i < roles.count; ++i) {
      if (roles.of[i] == Role::column_sum)
        plan.work.operands[i].data =
            temporaries.take<float>(plan.tasks() * round_up(work.shape.columns(), line_floats));
    }
    launch(context, seeded(body, work.seed), plan);
    for (int i = 0; i < roles.count; ++i) {
      const View& totals = work.operands[i];
      if (roles.of[i] != Role::column_sum || totals.data == nullptr) continue;
      const Index sums = totals.distinct_matrices(work.shape);
      const auto* partials = static_cast<const float*>(plan.work.operands[i].data);
      launch(context, PartialSums{}, PartialSumsPlan{partials, sums, plan.tasks() / sums, work.shape, totals});
    }
  }

  template <class Epilogue>
  static void gemm(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
    for (const View& view : work.result.operands) require_floats(view, work.a, work.b);
    launch(context, seeded(epilogue, work.result.seed), plan_gemm(work, Chip::settings().groups),
           Chip::template number_of_epilogue<Epilogue>());
  }

  template <class Body>
  static void attention(const Context& context, const Body& body, const AttentionWork& work) {
    Temporaries temporaries(context);
    const AttentionBackwardWork all = with_float_mask(temporaries, {work, {}, {}, {}, {}, {}});
    launch(context, seeded(body, work.seed), plan_attention(all, Pass::forward, nullptr, Body::modifies));
  }

  template <class Body>
  static void attention_backward(const Context& context, const Body& body, const AttentionBackwardWork& work) {
    Temporaries temporaries(context);
    const AttentionBackwardWork all = with_float_mask(temporaries, work);
    auto* dots = temporaries.take<float>(work.scores.batch() * work.scores.rows());
    for (const Pass pass : {Pass::query_gradients, Pass::key_gradients})
      launch(context, seeded(body, work.seed), plan_attention(all, pass, dots, Body::modifies));
  }

  template <class Body>
  static void grid(const Context& context, const Body& body, const GridWork& work) {
    for (const GridOperand& array : work.arrays) require_floats(array.view);
    constexpr Index word = sizeof(float);
    require_room(tile_floats<TileLayout>(typename Body::Operands{}) * word, ldm_floats * word, "a Sunway core");
    launch(context, seeded(body, work.seed), GridPlan{work});
  }

 private:
  // The job lies in the workspace, because the other groups cannot see this core's stack.
  template <class Body, class Plan>
  static void launch(const Context& context, const Body& body, const Plan& plan,
                     int kernel = Chip::template number_of<Body>()) {
    static_assert(sizeof(Body) <= sizeof(Job::body) && sizeof(Plan) <= sizeof(Job::plan));
    if (plan.tasks() == 0) return;
    const Settings settings = Chip::settings();
    const auto groups = static_cast<int>(std::min<Index>(settings.groups, ceil_div(plan.tasks(), group_cores)));
    Temporaries temporaries(context);
    Job* job = new (temporaries.take<Job>(1)) Job{kernel, groups, settings.double_buffers};
    new (job->body) Body(body);
    new (job->plan) Plan(plan);
    Chip::run(job);
  }

  // DMA moves whole words, and flags are bytes.
  static AttentionBackwardWork with_float_mask(Temporaries& temporaries, AttentionBackwardWork work) {
    if (work.mask_kind != MaskKind::boolean) return work;
    const auto* flags = static_cast<const std::uint8_t*>(work.mask.data);
    work.mask.data = temporaries.take<float>(work.mask.bytes);
    std::copy_n(flags, work.mask.bytes, static_cast<float*>(work.mask.data));
    return work;
  }
};

}  // namespace imbrex::tile::sunway
