# The module fastrl._cuda. It links the runtime statically, and so imports without a driver.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75)
  set(has_default_architectures TRUE)
endif()

if(FASTRL_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No working nvcc: building without the CUDA kernels.")
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    message(WARNING "The CUDA kernels need nvcc 12 or later: building without them.")
    return()
  endif()
endif()
enable_language(CUDA)

# A user's header may hold host-only code, so nvcc compiles it only if it sets kRunsOnGpu.
foreach(header IN LISTS own_headers)
  file(STRINGS "${header}" declaration REGEX "^[^/]*kRunsOnGpu *= *true")
  if(declaration)
    list(APPEND own_gpu_headers "${header}")
  endif()
endforeach()
list_tasks(gpu_tasks.h ${task_headers} ${own_gpu_headers})

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/*.cu)
# The kernels are a separate library, because nvcc must not get pybind11's or the linker's options.
add_library(cuda_kernels STATIC ${cuda_sources})
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                      CUDA_RUNTIME_LIBRARY Static)
set_source_files_properties(csrc/envs/envs.cu PROPERTIES COMPILE_OPTIONS -fmad=false)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(has_default_architectures)
  # The kernels use nothing newer than a T4 has, so one PTX serves all and nvcc's slow front end runs
  # once. CMake's own property would run it for each. Later GPUs compile the PTX for themselves.
  set_target_properties(cuda_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(cuda_kernels PRIVATE
                         "--generate-code=arch=compute_75,code=[sm_75,sm_80,sm_90,compute_75]")
  set(architectures "75 80 90 and PTX")
endif()
if(FASTRL_WERROR)
  target_compile_options(cuda_kernels PRIVATE -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/cuda/*.cpp csrc/bindings/tensor.cpp)
set(cuda_bindings ${CMAKE_CURRENT_BINARY_DIR}/generated/cuda_bindings.cpp)
join_sources(${cuda_bindings} ${binding_sources})
file(GLOB host_sources CONFIGURE_DEPENDS csrc/*/*_cuda.cpp)
pybind11_add_module(_cuda ${cuda_bindings} ${host_sources})
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(_cuda PRIVATE cuda_kernels ${CMAKE_DL_LIBS})
target_compile_definitions(_cuda PRIVATE FASTRL_CUDA_TENSORS
    FASTRL_CUDA_BUILD="nvcc ${CMAKE_CUDA_COMPILER_VERSION}, architectures ${architectures}")
install(TARGETS _cuda LIBRARY DESTINATION fastrl)
