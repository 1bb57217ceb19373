#include "sim/cuda/asynchronous/lines.h"

#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {

char* shared_pointer(std::uint32_t address, int bytes) {
  Block& block = Block::current();
  const Index offset = Index{address} - first_shared_address;
  if (offset < 0 || offset + bytes > block.grid().shared_bytes)
    block.fail("an asynchronous access to shared memory is out of bounds");
  return block.memory().shared() + offset;
}

SharedLines::Line& SharedLines::at(std::uint32_t address) {
  shared_pointer(address, 1);
  if (address / line_bytes >= lines_.size()) lines_.resize(address / line_bytes + 1);
  return lines_[address / line_bytes];
}

void SharedLines::require_landed(const Line& line) {
  if (line.is_loading)
    Block::current().fail("it uses a stage whose load is in flight: a wait is missing, or is for the wrong phase");
}

void SharedLines::require_idle(const Line& line) {
  if (line.readers > 0 || line.is_loading) Block::current().fail("a stage is overwritten in flight");
}

void SharedLines::require_fenced(std::uint32_t address) {
  if (at(address).unfenced_writes > 0)
    Block::current().fail("a proxy fence is missing between an ordinary write and an asynchronous access");
}

void SharedLines::touch(const void* pointer, bool writes) {
  Block& block = Block::current();
  const auto offset =
      reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(block.memory().shared());
  if (offset >= static_cast<std::uintptr_t>(block.grid().shared_bytes)) return;
  const std::uint32_t address = first_shared_address + offset;
  Line& line = at(address);
  if (!writes) return require_landed(line);
  require_idle(line);
  line.is_written = true;
  ++line.unfenced_writes;
  unfenced_[block.thread().number].push_back(address);
}

void SharedLines::fence() {
  std::vector<std::uint32_t>& own = unfenced_[Block::current().thread().number];
  for (const std::uint32_t address : own) --at(address).unfenced_writes;
  own.clear();
}

void SharedLines::start_loading(std::uint32_t address) {
  require_idle(at(address));
  require_fenced(address);
  at(address).is_loading = at(address).is_written = true;
}

void SharedLines::finish_loading(std::uint32_t address) { at(address).is_loading = false; }

void SharedLines::start_reading(std::uint32_t address) {
  require_landed(at(address));
  require_fenced(address);
  if (!at(address).is_written)
    Block::current().fail("it uses a stage that was never filled: a wait is missing, or is for the wrong phase");
  ++at(address).readers;
}

void SharedLines::finish_reading(std::uint32_t address) { --at(address).readers; }

}  // namespace imbrex::sim::cuda
