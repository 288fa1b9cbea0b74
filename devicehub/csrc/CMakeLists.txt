find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_bridge MODULE WITH_SOABI ${sources})
target_include_directories(_bridge PRIVATE .)
target_include_directories(_bridge SYSTEM PRIVATE "${TORCH_ROOT}/include/torch/csrc/api/include")
# pybind11 is torch's own copy, since the two exchange objects and exceptions.
target_link_libraries(_bridge PRIVATE devicehub_abi torch_cpu_library torch_python)
# Without this, some of torch's small headers bring in every operator's.
target_compile_definitions(_bridge PRIVATE AT_PER_OPERATOR_HEADERS)
# GCC takes the inline buffer of every c10::SmallVector for an uninitialised read.
target_compile_options(_bridge PRIVATE -fno-plt $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# From release 13 it also takes an element of a temporary c10::ArrayRef for a temporary.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(_bridge PRIVATE -Wno-dangling-reference)
endif()
set_target_properties(_bridge PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CORE_PACKAGE}")

# torch's headers cost more than our code, so files that share them compile as one. For the
# per-operator path that also inlines across files.
function(compile_as_one group)
  file(GLOB members ${ARGN})
  set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${group})
endfunction()
compile_as_one(calls runtime/*.cpp storage/*.cpp calls/*.cpp plans/*.cpp dispatch/*.cpp)
compile_as_one(setup torch_glue/*.cpp calls/operator.cpp storage/graph.cpp runtime/abi.cpp
               runtime/streams.cpp runtime/timeline.cpp)
compile_as_one(calls torch_glue/tensor_operators.cpp)
compile_as_one(entries torch_glue/unboxed.cpp torch_glue/vendor_gradients.cpp)
compile_as_one(rules shape_rules/*.cpp)
compile_as_one(python python/*.cpp)
compile_as_one(distributed distributed/*.cpp python/process_groups.cpp)
set_target_properties(_bridge PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
