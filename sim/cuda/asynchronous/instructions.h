// The wrappers of tile/cuda/hopper and tile/cuda/blackwell, for the host. Each instruction takes effect only at its
// wait.
#pragma once

#include "sim/cuda/device.h"
#include "sim/cuda/numbers.h"

namespace imbrex::sim::cuda {

// One thread's part of a `wgmma`.
struct GroupProduct {
  tile::cuda::Accumulator* sums;
  int columns;
  Pair<Number> types;
  Pair<bool> transposes;
  Pair<std::uint64_t> descriptors;
  bool adds;
  const tile::cuda::Words<4>* a = nullptr;  // if it is in registers
};

void start_product(GroupProduct product);
void land_products(int pending_groups);
void land_stores(int pending_groups);
void set_registers(int count, bool raises);

constexpr Number number_of(tile::Float16 /*type*/) { return Number::float16; }
constexpr Number number_of(tile::BFloat16 /*type*/) { return Number::bfloat16; }
constexpr Number number_of(tile::cuda::E4M3 /*type*/) { return Number::e4m3; }
constexpr Number number_of(tile::cuda::E5M2 /*type*/) { return Number::e5m2; }

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

inline int multiprocessors(const Context& /*context*/) { return sim::cuda::device().multiprocessors; }

inline int specific_architecture(const Context& /*context*/) {
  const int architecture = sim::cuda::device().architecture;
  return architecture == hopper || architecture == blackwell ? architecture : 0;
}

std::uint32_t shared_address(const void* pointer);
void sync_warp();
void sync_some(unsigned number, unsigned threads);
void arrive_among_some(unsigned number, unsigned threads);
void sync_cluster();

void init_barrier(Barrier* barrier, unsigned arrivals);
void arrive(Barrier* barrier);
void arrive_in_block(Barrier* barrier, unsigned rank);
void arrive_expecting(Barrier* barrier, unsigned bytes);
void wait_for_phase(Barrier* barrier, unsigned parity);
void fence_proxy();

TensorMap make_tensor_map(const TensorLayout& layout);
void load_box(void* shared, const TensorMap& map, Coordinates from, Barrier* barrier);
void multicast_box(void* shared, const TensorMap& map, Coordinates from, Barrier* barrier, std::uint16_t blocks);
void load_bytes(void* shared, const void* global, unsigned bytes, Barrier* barrier);
void add_floats(float* global, const void* shared, unsigned bytes);
void store_box(const TensorMap& map, Coordinates to, const void* shared);
void commit_stores();

template <int Pending>
void wait_for_stores() {
  sim::cuda::land_stores(Pending);
}

void store_matrices(void* row, Words<4> from);

template <int Count>
void lower_registers() {
  sim::cuda::set_registers(Count, false);
}

template <int Count>
void raise_registers() {
  sim::cuda::set_registers(Count, true);
}

template <class T, class = decltype(T::largest)>
std::uint32_t narrow(T type, Pair<float> pair) {
  const sim::cuda::Number number = sim::cuda::number_of(type);
  return sim::cuda::encode_byte(number, pair.first) | sim::cuda::encode_byte(number, pair.second) << 8;
}

void fence_products();
void commit_products();

template <int Pending>
void wait_for_products() {
  sim::cuda::land_products(Pending);
}

template <class T>
void pin(T& /*value*/) {}
inline void end_basic_block() {}

template <bool TransposedA, bool TransposedB, class T, int Tiles>
void wgmma(T type, Accumulator (&c)[Tiles], std::uint64_t a, std::uint64_t b, bool adds) {
  const sim::cuda::Number number = sim::cuda::number_of(type);
  sim::cuda::start_product({c, 8 * Tiles, {number, number}, {TransposedA, TransposedB}, {a, b}, adds});
}

template <class T, int Tiles>
void wgmma(T type, Accumulator (&c)[Tiles], const Words<4>& a, std::uint64_t b) {
  const sim::cuda::Number number = sim::cuda::number_of(type);
  sim::cuda::start_product({c, 8 * Tiles, {number, number}, {false, true}, {0, b}, true, &a});
}

template <class A, class B>
void wgmma(A of_a, B of_b, Accumulator (&c)[16], std::uint64_t a, std::uint64_t b, bool adds) {
  sim::cuda::start_product({c, 128, {sim::cuda::number_of(of_a), sim::cuda::number_of(of_b)}, {}, {a, b}, adds});
}

void take_tensor_memory(std::uint32_t* address, unsigned columns);
void release_tensor_memory(std::uint32_t address, unsigned columns);
void tcgen05_mma(std::uint32_t sums, std::uint64_t a, std::uint64_t b, std::uint32_t kind, bool adds);
void arrive_after_products(Barrier* barrier);
Words<8> read_tensor_memory(std::uint32_t address);
inline void fence_before_sync() {}
inline void fence_after_sync() {}

}  // namespace imbrex::tile::cuda
