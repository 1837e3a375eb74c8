// Finds out who is stuck once a call has failed, and gathers every rank's flight record.
//
// Each function that returns text gives lines to add to the error, and never throws.
#pragma once

#include "mpi/connect.hpp"

namespace pytorch_mpi::diagnosis {

// `hosts` is by world rank. Records go to `trace_prefix` and the rank, or nowhere if that is empty.
void start(std::vector<std::string> hosts, std::string trace_prefix);

// Names the members that have not made the group's collective of this number.
std::string find_absentees(const MpiChannels& group, uint64_t collective);
std::string describe_ranks(const std::vector<int>& world_ranks);
std::string write_records();

}  // namespace pytorch_mpi::diagnosis
