find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_bridge MODULE WITH_SOABI ${sources})
target_include_directories(_bridge PRIVATE .)
target_include_directories(_bridge SYSTEM PRIVATE "${TORCH_ROOT}/include/torch/csrc/api/include")
# pybind11 is torch's own copy, since the two exchange objects and exceptions.
target_link_libraries(_bridge PRIVATE devicehub_abi torch_cpu_library torch_python)
# GCC takes the inline buffer of every c10::SmallVector for an uninitialised read.
target_compile_options(_bridge PRIVATE -fno-plt $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# From release 13 it also takes an element of a temporary c10::ArrayRef for a temporary.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(_bridge PRIVATE -Wno-dangling-reference)
endif()
set_target_properties(_bridge PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CORE_PACKAGE}")

# These share torch's slowest headers, so they compile as one.
file(GLOB distributed_sources distributed/*.cpp)
set_source_files_properties(${distributed_sources} PROPERTIES UNITY_GROUP distributed)
set_target_properties(_bridge PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
