// The part of a compute core's runtime that imbrex uses.
//
// A transfer poisons its destination when it is issued, and lands only when a wait needs its reply.
#pragma once

#include <cstddef>

#include "sim/sunway/pipes.h"

namespace imbrex::sim::sunway {

int core_number();
int group_number();

}  // namespace imbrex::sim::sunway

#define CRTS_tid (imbrex::sim::sunway::core_number())
#define CRTS_rid (CRTS_tid / 8)
#define CRTS_cid (CRTS_tid % 8)
#define CRTS_cgn (imbrex::sim::sunway::group_number())

using crts_rply_t = volatile int;

// `length` is the total, `block` one row, and `gap` what lies between rows in main memory.
int CRTS_dma_iget(void* to, const void* from, int length, crts_rply_t* reply);
int CRTS_dma_iput(void* to, const void* from, int length, crts_rply_t* reply);
int CRTS_dma_iget_stride(void* to, const void* from, int length, int block, int gap, crts_rply_t* reply);
int CRTS_dma_iput_stride(void* to, const void* from, int length, int block, int gap, crts_rply_t* reply);
int CRTS_dma_get(void* to, const void* from, int length);
int CRTS_dma_put(void* to, const void* from, int length);
void CRTS_dma_wait_value(crts_rply_t* reply, int count);

// A remote address is given as the same place in this core's LDM. A broadcast also reaches its sender.
int CRTS_rma_iput(const void* from, crts_rply_t* local_reply, int length, int core, void* to,
                  crts_rply_t* remote_reply);
int CRTS_rma_row_ibcast(void* to, const void* from, int length, crts_rply_t* local_reply, crts_rply_t* remote_reply);
int CRTS_rma_col_ibcast(void* to, const void* from, int length, crts_rply_t* local_reply, crts_rply_t* remote_reply);
void CRTS_rma_wait_value(crts_rply_t* reply, int count);

void CRTS_ssync_array();
void CRTS_ssync_row();
void CRTS_ssync_col();

// Blocks are freed in the reverse order.
void* ldm_malloc(std::size_t bytes);
void ldm_free(void* block, std::size_t bytes);
