// Lets collectives write to conjugated and negated views, such as `z.conj().imag`.
#pragma once

namespace pytorch_mpi {

// PyTorch's dispatcher hands a backend a copy of such a view, and the result is silently lost.
// After this, our groups get the view itself. Other backends get the copy, as before.
void pass_lazy_views_through();

}  // namespace pytorch_mpi
