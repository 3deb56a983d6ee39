#pragma once

#include <string>
#include <vector>

namespace fastrl {

// The instruction sets that this build has and this processor runs, best last.
std::vector<std::string> available_isas();
void select_isa(const std::string& name);

}  // namespace fastrl
