#pragma once

#include <string>
#include <vector>

namespace fastrl {

// The instruction sets that this build has and this processor runs, best last.
std::vector<std::string> available_isas();
// Whether the kernels in use have an instruction for bfloat16 products.
bool has_bfloat16();
void select_isa(const std::string& name);

}  // namespace fastrl
