// MLA on CDNA, with one workgroup on each compute unit.
#include "arch/cdna/launch.h"
#include "mla/warp/main_loop.h"
#include "mla/helpers.hip"

using namespace sparge;

MAIN_LOOP(mla::THREADS, 1) attend_to_latents(const MlaParams p) {
  const u32 tickets = p.partitions * p.row_groups;
  const u32 ticket = own_ticket(tickets, p.chiplets, ceil_div(tickets, p.chiplets));
  const auto rows = mla::RowGroup::of(p, ticket % p.row_groups);
  for (mla::Pieces pieces(p, ticket / p.row_groups); pieces.any_left();)
    mla::MainLoop<Config>(read_again<MlaParams>(), rows, pieces.take()).run();
}
