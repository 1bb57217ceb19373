#include "ops/pending_rows.h"

#include <algorithm>

#include "imbrex/runtime.h"

namespace imbrex::ops {
namespace {

// A task of a parallel region runs operators on its own thread, with a workspace of that thread's.
Context context_of_worker() {
  static thread_local HostWorkspace workspace;
  Context context;
  context.workspace = &workspace;
  return context;
}

Tensor as_matrix(const Tensor& contiguous) {
  return Tensor::dense(contiguous.data, {contiguous.sizes.without_last(1).product(), contiguous.sizes[-1]},
                       contiguous.dtype);
}

struct Access {
  std::uintptr_t first, end;
  bool writes;
};

void add_accesses(const Value& value, bool writes, std::vector<Access>& accesses) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    const auto first = reinterpret_cast<std::uintptr_t>(tensor->data);
    accesses.push_back({first, first + bytes_spanned(*tensor), writes});
  }
  if (const auto* list = std::get_if<std::vector<Value>>(&value)) {
    for (const Value& element : *list) add_accesses(element, writes, accesses);
  }
}

}  // namespace

PendingRows::PendingRows(const Operator& producer, std::vector<Value> arguments, bool is_read_later)
    : producer_(producer),
      arguments_(std::move(arguments)),
      result_place_(producer.place_of("out")),
      is_read_later_(is_read_later) {
  const Dims& sizes = std::get<Tensor>(arguments_[result_place_]).sizes;
  const Dims rows = sizes.without_last(std::min(1, sizes.rank()));
  for (const std::string_view name : producer.row_parameters) {
    const std::size_t place = producer.place_of(name);
    const auto* tensor = std::get_if<Tensor>(&arguments_[place]);
    if (tensor == nullptr) continue;
    const int more_axes = tensor->rank() - rows.rank();
    const bool has_the_rows =
        rows.rank() > 0 && (more_axes == 0 || more_axes == 1) && tensor->sizes.without_last(more_axes) == rows;
    by_rows_.emplace_back(place, has_the_rows ? merged(*tensor, 0, rows.rank()) : Optional());
  }
}

// Dropout numbers the elements of the whole tensor, and a norm over several axes has fewer means than rows.
bool PendingRows::works_on_single_rows() const {
  for (std::size_t place = 0; place < arguments_.size(); ++place) {
    const std::string_view name = producer_.parameters[place].name;
    const bool is_given = !std::holds_alternative<std::monostate>(arguments_[place]);
    if (is_given && (name == "seed" || name == "skipped_rows")) return false;
  }
  return std::all_of(by_rows_.begin(), by_rows_.end(), [](const auto& each) { return each.second.has_value(); });
}

// Some rows are computed twice, and the two operators run at once. So what one writes, neither may touch in another
// role, but for the result that passes between them.
bool PendingRows::shares_memory_with(const Operator& consumer, const std::vector<Value>& arguments) const {
  std::vector<Access> accesses;
  for (std::size_t place = 0; place < arguments_.size(); ++place)
    add_accesses(arguments_[place], producer_.parameters[place].is_written, accesses);
  const std::size_t own = accesses.size(), input = consumer.place_of("input");
  for (std::size_t place = 0; place < arguments.size(); ++place) {
    if (place != input) add_accesses(arguments[place], consumer.parameters[place].is_written, accesses);
  }
  for (std::size_t i = 0; i < own; ++i) {
    for (std::size_t j = i + 1; j < accesses.size(); ++j) {
      const Access &a = accesses[i], &b = accesses[j];
      if ((a.writes || b.writes) && a.first < b.end && b.first < a.end) return true;
    }
  }
  return false;
}

bool PendingRows::can_feed(const Operator& consumer, const std::vector<Value>& arguments) const {
  const auto& input = std::get<Tensor>(arguments[consumer.place_of("input")]);
  const auto& result = std::get<Tensor>(arguments_[result_place_]);
  const bool is_the_result = input.data == result.data && input.dtype == result.dtype && input.rank() > 1 &&
                             result.rank() > 1 && is_contiguous(input) && is_contiguous(result) &&
                             as_matrix(input).sizes == as_matrix(result).sizes;
  if (!is_the_result || !has_enough_rows(result)) return false;
  if (!works_on_single_rows() || shares_memory_with(consumer, arguments)) return false;
  compute({0, 0}, 1);
  return true;
}

// Returns the rows of the result. They go to `to`, or to their own place if that is null.
Tensor PendingRows::compute_into(const Context& context, tile::Span rows, Index spacing, void* to) const {
  std::vector<Value> arguments = arguments_;
  for (const auto& [place, all] : by_rows_) {
    Tensor some = all->narrowed(0, rows.first, rows.count);
    some.strides[0] *= spacing;
    if (place == result_place_ && to != nullptr) some.data = to;
    arguments[place] = some;
  }
  producer_.call(context, arguments);
  return std::get<Tensor>(arguments[result_place_]);
}

void PendingRows::compute(tile::Span rows, Index spacing) const {
  compute_into(context_of_worker(), rows, spacing, nullptr);
}

void* PendingRows::compute_band(tile::Span rows, void* scratch) const {
  const Context context = context_of_worker();
  const Tensor band = compute_into(context, rows, 1, is_read_later_ ? nullptr : scratch);
  if (reader_) reader_(context, rows, band);
  return band.data;
}

void PendingRows::complete(const Context& context) {
  if (state == State::in_place) return;
  producer_.call(context, arguments_);
  if (reader_ && state == State::waiting) {
    const Tensor all = as_matrix(std::get<Tensor>(arguments_[result_place_]));
    reader_(context, {0, all.sizes[0]}, all);
  }
  state = State::in_place;
}

void PendingRows::finish_bands() { state = is_read_later_ ? State::in_place : State::consumed; }

}  // namespace imbrex::ops
