// Makes a layout: checks that no view leaves its buffer, and places the temporaries in the arena.
#include <algorithm>

#include "plan/definition.h"

namespace imbrex::plan {
namespace {

constexpr Index alignment = 64;

struct Extent {
  Index elements = 1;
  Index bytes = 0;  // They reach from the start of the first element to the end of the last.
};

Extent extent_of(const View& view, const std::vector<Index>& variables) {
  const Tensor form = form_of(view, variables);
  Index elements = 1, last = 0;
  bool is_empty = false;
  for (int axis = 0; axis < form.rank(); ++axis) {
    if (form.sizes[axis] < 0 || form.strides[axis] < 0) fail(text_of(view) + " has a negative size or stride");
    // An operator may multiply any of the sizes, so even those of an empty view must not overflow.
    const Index size = std::max<Index>(form.sizes[axis], 1);
    elements = checked_product(elements, size);
    last = checked_sum(last, checked_product(size - 1, form.strides[axis]));
    is_empty = is_empty || form.sizes[axis] == 0;
  }
  if (is_empty) return {0, 0};
  return {elements, checked_product(checked_sum(last, 1), element_bytes(view.dtype))};
}

// The size of each buffer. It is zero for one that is unused, or whose form is not known before the run.
class BufferBytes {
 public:
  BufferBytes(const Definition& definition, const std::vector<Index>& variables) {
    for (const Input& input : definition.inputs)
      inputs_.push_back(input.kind == Input::Kind::tensor ? extent_of(input.view, variables).bytes : 0);
    for (const Output& output : definition.outputs) {
      const Extent extent = output.view.is_as_given ? Extent{0, 0} : extent_of(output.view, variables);
      if (extent.bytes / element_bytes(output.view.dtype) != extent.elements)
        fail("the output " + text_of(output.view) + " has gaps, or overlaps itself");
      outputs_.push_back(extent.bytes);
    }
    for (const Temporary& temporary : definition.temporaries) {
      temporaries_.push_back(temporary.is_used ? temporary.bytes.value(variables) : 0);
      if (temporaries_.back() < 0) fail("a temporary has a negative size, " + temporary.bytes.text());
    }
  }

  Index of(const Buffer& buffer) const {
    using Role = Buffer::Role;
    return (buffer.role == Role::input    ? inputs_
            : buffer.role == Role::output ? outputs_
                                          : temporaries_)[buffer.number];
  }

 private:
  std::vector<Index> inputs_, outputs_, temporaries_;
};

void check_views(const Step& step, const BufferBytes& buffer_bytes, const std::vector<Index>& variables) {
  for_each_view(step.arguments, [&](const View& view) {
    if (view.is_as_given) return;
    const Index offset = view.byte_offset.value(variables), bytes = extent_of(view, variables).bytes;
    if (bytes == 0) return;
    const Index room = buffer_bytes.of(view.buffer);
    if (offset < 0 || bytes > room - offset)
      fail(step.name + " takes " + text_of(view) + ", which leaves its buffer of " + std::to_string(room) + " bytes");
    if (offset % element_bytes(view.dtype) != 0)
      fail(step.name + " takes " + text_of(view) + ", which is not aligned for its type");
  });
}

struct Block {
  std::size_t temporary, first_step, last_step;
  Index bytes, offset = 0;
};

// Gives each block the lowest offset that is free for all its lifetime. The largest go first, because the small ones
// can then fill the gaps. Returns them in the order of their offsets.
std::vector<Block> placed(std::vector<Block> blocks) {
  std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : a.temporary < b.temporary;
  });
  std::vector<Block> by_offset;
  by_offset.reserve(blocks.size());
  for (Block& block : blocks) {
    for (const Block& other : by_offset) {
      if (other.last_step < block.first_step || block.last_step < other.first_step) continue;
      if (other.offset - block.offset >= block.bytes) break;
      block.offset = std::max(block.offset, checked_sum(other.offset, other.bytes));
    }
    const auto is_lower = [](const Block& a, const Block& b) { return a.offset < b.offset; };
    by_offset.insert(std::upper_bound(by_offset.begin(), by_offset.end(), block, is_lower), block);
  }
  return by_offset;
}

}  // namespace

Layout::Layout(std::shared_ptr<const Definition> definition, std::vector<Index> variables)
    : definition_(std::move(definition)), variables_(std::move(variables)), offsets_(definition_->temporaries.size()) {
  input_forms_ = input_forms(*definition_, variables_);
  const BufferBytes buffer_bytes(*definition_, variables_);
  for (const Step& step : definition_->steps) check_views(step, buffer_bytes, variables_);

  std::vector<Block> blocks;
  for (std::size_t number = 0; number < offsets_.size(); ++number) {
    const Temporary& temporary = definition_->temporaries[number];
    const Index bytes = buffer_bytes.of({Buffer::Role::temporary, number});
    const Index padded = checked_sum(bytes, alignment - 1) / alignment * alignment;
    if (bytes > 0) blocks.push_back({number, temporary.first_step, temporary.last_step, padded});
  }
  for (const Block& block : placed(std::move(blocks))) {
    offsets_[block.temporary] = block.offset;
    arena_bytes_ = std::max(arena_bytes_, checked_sum(block.offset, block.bytes));
  }
}

}  // namespace imbrex::plan
