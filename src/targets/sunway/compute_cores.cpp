// Compiled with -mslave.
#include "imbrex/tile/sunway/attention.h"
#include "imbrex/tile/sunway/gemm.h"
#include "imbrex/tile/sunway/rows.h"
#include "targets/sunway/kernels.h"

namespace imbrex::sunway {
namespace {

namespace schedules = tile::sunway;
using schedules::Job;

template <class Body>
void map(const Job& job) {
  schedules::map(job, schedules::tile_function<Body>());
}

template <class Body>
void rows(const Job& job) {
  schedules::RowsSchedule(job, schedules::roles_of(typename Body::Operands{})).run<Body>();
}

template <class Epilogue>
void gemm(const Job& job) {
  schedules::gemm(job, schedules::tile_function<Epilogue>());
}

template <class... MapBodies, class... RowsBodies, class... EpilogueBodies>
void run(const Job& job, List<MapBodies...> /*maps*/, List<RowsBodies...> /*rows*/,
         List<EpilogueBodies...> /*epilogues*/) {
  using Kernel = void (*)(const Job&);
  static constexpr Kernel kernels[] = {&map<MapBodies>..., &rows<RowsBodies>..., &schedules::attention<Attention>,
                                       &schedules::add_partial_sums, &gemm<EpilogueBodies>...};
  kernels[job.kernel](job);
}

}  // namespace
}  // namespace imbrex::sunway

void slave_imbrex_run(void* job) {
  using namespace imbrex::sunway;  // NOLINT(google-build-using-namespace)
  Job own;
  CRTS_dma_get(&own, job, sizeof own);
  if (CRTS_cgn < own.groups) run(own, Maps{}, Rows{}, Epilogues{});
}
