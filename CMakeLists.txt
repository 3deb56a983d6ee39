cmake_minimum_required(VERSION 3.18...3.31)
project(fastrl LANGUAGES CXX)

option(FASTRL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FASTRL_WERROR "Treat compiler warnings as errors" OFF)
set(FASTRL_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where nvcc works")
set(FASTRL_ENV_DIR "" CACHE PATH "A folder of more environments, one header each")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "fastrl's kernels use vector extensions: build with GCC or Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include_directories(csrc)
# Never -ffast-math: it deletes the NaN checks.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-fno-math-errno>")
if(FASTRL_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()
if(FASTRL_SANITIZE)
  set(FASTRL_CUDA OFF)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

# Writes one source that includes the others. Most of the time that a binding takes to compile goes
# into pybind11's headers, which are then compiled once. So the bindings' private names must differ.
function(join_sources name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  string(CONCAT content ${includes})
  file(CONFIGURE OUTPUT ${name} CONTENT "${content}" @ONLY)
endfunction()

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
set(core_bindings ${CMAKE_CURRENT_BINARY_DIR}/generated/core_bindings.cpp)
join_sources(${core_bindings} ${binding_sources})

file(GLOB portable_sources CONFIGURE_DEPENDS csrc/*/*.cpp csrc/ops/*/*.cpp)
list(REMOVE_ITEM portable_sources ${binding_sources})
# add_isa compiles the dispatch tables, and cmake/cuda.cmake the host code of the CUDA kernels.
list(FILTER portable_sources EXCLUDE REGEX "_(table|cuda)\\.cpp$")
pybind11_add_module(_core ${core_bindings} ${portable_sources})
target_link_libraries(_core PRIVATE Threads::Threads)

# Writes a header that lists environments: NAME.h defines fastrl::envs::NAME::Env.
function(list_tasks name)
  foreach(header IN LISTS ARGN)
    get_filename_component(task "${header}" NAME_WE)
    string(APPEND includes "#include \"${header}\"\n")
    string(APPEND visits " visit(${task})")
  endforeach()
  file(CONFIGURE OUTPUT generated/${name} CONTENT "${includes}#define FASTRL_EACH_TASK(visit)${visits}\n")
endfunction()

file(GLOB task_headers CONFIGURE_DEPENDS csrc/envs/tasks/*.h)
if(FASTRL_ENV_DIR)
  get_filename_component(env_dir "${FASTRL_ENV_DIR}" ABSOLUTE)
  file(GLOB own_headers CONFIGURE_DEPENDS "${env_dir}/*.h")
  if(NOT own_headers)
    message(FATAL_ERROR "FASTRL_ENV_DIR is ${env_dir}, which holds no header.")
  endif()
endif()
list_tasks(all_tasks.h ${task_headers} ${own_headers})
include_directories(${CMAKE_CURRENT_BINARY_DIR}/generated)
# Users' environment headers may include the ops' maths from math/, where release 0.1 had it.
foreach(header ops/scan/scan_math.h ops/adam/adam_math.h ops/moments/moments_math.h
        ops/moments/standardize_math.h ops/distributions/distributions_math.h
        ops/distributions/action_parts.h ops/ppo_loss/ppo_loss_math.h nn/layers/activation_math.h)
  string(REGEX REPLACE ".*/|_loss|_math" "" name ${header})
  file(CONFIGURE OUTPUT generated/math/${name} CONTENT "#include \"${header}\"\n")
endforeach()
# The compilers' built-in versions of these functions round differently from NumPy's.
set_source_files_properties(csrc/envs/env_table.cpp PROPERTIES COMPILE_OPTIONS
                            "-ffp-contract=off;-fno-builtin-sin;-fno-builtin-cos;-fno-builtin-pow")

# Compiles every SIMD kernel once more, for one instruction set. Add the sets oldest first, because
# the linker keeps the first copy of an inline function that several objects define.
function(add_isa name vector_bytes)
  add_library(simd_${name} OBJECT csrc/core/simd_table.cpp csrc/envs/env_table.cpp)
  target_compile_definitions(simd_${name} PRIVATE
                             FASTRL_ISA=${name} FASTRL_VECTOR_BYTES=${vector_bytes})
  target_compile_options(simd_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(_core PRIVATE $<TARGET_OBJECTS:simd_${name}>)
  add_dependencies(_core simd_${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(_core PRIVATE FASTRL_HAS_${upper})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" targets_x86_64)
check_cxx_symbol_exists(__aarch64__ "" targets_arm64)
if(targets_arm64)
  add_isa(neon 16)
else()
  add_isa(baseline 16)
endif()
if(FASTRL_SANITIZE)
  # AVX-512's vector width and tiling in portable instructions, so that any machine can check them.
  add_isa(portable512 64)
  # Optimising pybind11's templates would take longer than the tests do.
  set_source_files_properties(${core_bindings} PROPERTIES COMPILE_OPTIONS -O0)
endif()
if(targets_x86_64)
  add_isa(avx2 32 -mavx2 -mfma)
endif()
if(targets_x86_64 AND NOT FASTRL_SANITIZE)
  add_isa(avx512 64 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()

install(TARGETS _core LIBRARY DESTINATION fastrl)

if(FASTRL_CUDA)
  include(cmake/cuda.cmake)
endif()
