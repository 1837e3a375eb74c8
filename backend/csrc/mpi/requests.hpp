// MPI's requests that are under way, each with what it is for.
#pragma once

#include <algorithm>
#include <vector>

#include "mpi/runtime.hpp"

namespace pytorch_mpi {

// Also true of MPI_REQUEST_NULL, which a finished request becomes.
inline bool is_finished(MPI_Request& request) {
  int is_done = 0;
  runtime::check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), "MPI_Test");
  return is_done;
}

template <typename Owner>
class Requests {
 public:
  // Returns false, and keeps nothing, if it has finished already, as a small message usually has.
  bool add(MPI_Request request, Owner owner) {
    if (is_finished(request)) return false;
    requests_.push_back(request);
    owners_.push_back(std::move(owner));
    return true;
  }

  // Hands over the owners of those that have finished, and returns whether there were any.
  template <typename OnFinish>
  bool test(OnFinish on_finish) {
    if (requests_.empty()) return false;
    int count = 0;
    indices_.resize(requests_.size());
    runtime::check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                                indices_.data(), MPI_STATUSES_IGNORE),
                   "MPI_Testsome");
    if (count <= 0) return false;
    size_t kept = 0;
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL) {
        on_finish(owners_[i]);
      } else {
        std::swap(requests_[kept], requests_[i]);
        std::swap(owners_[kept++], owners_[i]);
      }
    }
    requests_.resize(kept);
    owners_.resize(kept);
    return true;
  }

  bool is_empty() const { return requests_.empty(); }
  // MPI goes on with them, so their memory must stay.
  void abandon() {
    for (MPI_Request& request : requests_) MPI_Request_free(&request);
  }

 private:
  std::vector<MPI_Request> requests_;
  std::vector<Owner> owners_;
  std::vector<int> indices_;
};

}  // namespace pytorch_mpi
