#include "bindings/scan.h"

#include "bindings/bindings.h"
#include "ops/scan/scan.h"

namespace fastrl {

void bind_scan(py::module_& module) {
  define_scans<Index>(module, [](const auto& scan, int, Index threads) {
    run_scan(scan, checked_threads(threads));
  });
}

}  // namespace fastrl
