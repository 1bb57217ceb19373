#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void check_update(const AdamWUpdate& update) {
  const Check check("adamw");
  const Dims& sizes = update.parameter.sizes;
  check.type("parameter", update.parameter);
  check.shape("gradient", update.gradient, sizes);
  check.shape("exp_avg", update.state.exp_avg, sizes);
  check.shape("exp_avg_sq", update.state.exp_avg_sq, sizes);
  check.shape("max_exp_avg_sq", update.state.max_exp_avg_sq, sizes);
  check.shape("compensation", update.state.compensation, sizes);
}

kernels::AdamWStep step_of(const AdamWOptions& options, double number) {
  kernels::AdamWStep step{};
  step.sign = options.maximize ? -1.F : 1.F;
  step.decay = static_cast<float>(1 - options.rate * options.weight_decay);
  step.mean_rate = static_cast<float>(1 - options.beta1);
  step.beta2 = static_cast<float>(options.beta2);
  step.square_rate = static_cast<float>(1 - options.beta2);
  step.step_size = static_cast<float>(options.rate / (1 - std::pow(options.beta1, number)));
  step.unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, number)));
  step.epsilon = static_cast<float>(options.epsilon);
  return step;
}

// Holds an update's tensors in the order of its body's operands.
class UpdateOperands {
 public:
  explicit UpdateOperands(const AdamWUpdate& update) {
    const AdamWState& state = update.state;
    if (state.compensation) tensors_[count_++] = &*state.compensation;
    for (const Tensor* tensor : {&update.parameter, &update.gradient, &state.exp_avg, &state.exp_avg_sq})
      tensors_[count_++] = tensor;
    if (state.max_exp_avg_sq) tensors_[count_++] = &*state.max_exp_avg_sq;
  }

  const Tensor* const* begin() const { return tensors_; }
  const Tensor* const* end() const { return tensors_ + count_; }

 private:
  const Tensor* tensors_[tile::FlatOperands::most] = {};
  int count_ = 0;
};

// Calls use(body).
template <class Use>
void with_body(const AdamWOptions& options, const AdamWUpdate& update, Use use) {
  const AdamWState& state = update.state;
  const auto with = [&](auto body) {
    if (!state.compensation) return use(body);
    use(kernels::Compensated<decltype(body)>{body, format_of(update.parameter)});
  };
  const kernels::AdamWStep step = step_of(options, state.step);
  state.max_exp_avg_sq ? with(kernels::AmsGrad<float>{step}) : with(kernels::AdamW<float>{step});
}

void update_alone(const Context& context, const AdamWOptions& options, const AdamWUpdate& update) {
  Optional operands[tile::FlatOperands::most];
  std::size_t count = 0;
  for (const Tensor* tensor : UpdateOperands(update)) operands[count++] = *tensor;
  with_body(options, update, [&](const auto& body) { map(context, body, Operands(operands, count)); });
}

// Says of each update whether one of its tensors may share memory with another tensor, as when a parameter is listed
// twice. Such updates have to run in turn.
std::vector<bool> find_overlaps(const std::vector<AdamWUpdate>& updates) {
  struct Range {
    std::uintptr_t begin, end;
    std::size_t update;
  };
  std::vector<Range> ranges;
  ranges.reserve(updates.size() * tile::FlatOperands::most);
  for (std::size_t i = 0; i < updates.size(); ++i) {
    for (const Tensor* tensor : UpdateOperands(updates[i])) {
      const auto begin = reinterpret_cast<std::uintptr_t>(tensor->data);
      if (const Index bytes = bytes_spanned(*tensor); bytes > 0) ranges.push_back({begin, begin + bytes, i});
    }
  }
  std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
  std::vector<bool> overlaps(updates.size());
  Range furthest{};
  for (const Range& range : ranges) {
    if (range.begin < furthest.end) overlaps[range.update] = overlaps[furthest.update] = true;
    if (range.end > furthest.end) furthest = range;
  }
  return overlaps;
}

// An update is flat if its tensors lie alike and have no gaps, whatever the order of their axes.
bool is_flat(const AdamWUpdate& update) {
  const Tensor& parameter = update.parameter;
  if (parameter.elements() == 0 || bytes_spanned(parameter) != parameter.elements() * (parameter.dtype.bits / 8))
    return false;
  for (const Tensor* tensor : UpdateOperands(update)) {
    for (int axis = 0; axis < parameter.rank(); ++axis) {
      if (parameter.sizes[axis] > 1 && tensor->strides[axis] != parameter.strides[axis]) return false;
    }
  }
  return true;
}

// One launch takes flat updates that are at the same step, and have the same operands in the same formats.
using Formats = std::array<tile::Format, tile::FlatOperands::most>;
struct Group {
  const AdamWUpdate* example = nullptr;
  std::vector<tile::FlatOperands> entries;
};
using Groups = std::map<std::tuple<Formats, double, bool, bool>, Group>;

void add_to_group(Groups& groups, const AdamWUpdate& update) {
  tile::FlatOperands entry{{}, update.parameter.elements()};
  Formats formats{};
  std::size_t count = 0;
  for (const Tensor* tensor : UpdateOperands(update)) {
    entry.data[count] = tensor->data;
    formats[count++] = format_of(*tensor);
  }
  const AdamWState& state = update.state;
  Group& group = groups[{formats, state.step, state.compensation.has_value(), state.max_exp_avg_sq.has_value()}];
  group.example = &update;
  group.entries.push_back(entry);
}

}  // namespace

void adamw(const Context& context, const AdamWOptions& options, const Tensor& parameter, const Tensor& gradient,
           const AdamWState& state) {
  adamw_all(context, options, {{parameter, gradient, state}});
}

void adamw_all(const Context& context, const AdamWOptions& options, const std::vector<AdamWUpdate>& updates) {
  std::for_each(updates.begin(), updates.end(), check_update);
  const Target& target = target_of(context);
  const std::vector<bool> overlaps = find_overlaps(updates);
  Groups groups;
  for (std::size_t i = 0; i < updates.size(); ++i) {
    const bool joins = target.has_map_lists() && !overlaps[i] && is_flat(updates[i]);
    joins ? add_to_group(groups, updates[i]) : update_alone(context, options, updates[i]);
  }
  for (const auto& keyed : groups) {
    const Group& group = keyed.second;
    const auto& formats = std::get<Formats>(keyed.first);
    tile::MapListWork work{group.entries.data(), static_cast<Index>(group.entries.size())};
    std::copy(formats.begin(), formats.end(), work.formats);
    with_body(options, *group.example, [&](const auto& body) { target.launch(context, body, work); });
  }
}

}  // namespace imbrex::ops
