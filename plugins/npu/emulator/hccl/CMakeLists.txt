find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

add_library(hccl SHARED collectives.cpp communicator.cpp gloo.cpp rounds.cpp threads.cpp unsupported.cpp)
target_link_libraries(hccl PRIVATE ascendcl torch_cpu_library Python::Module ${CMAKE_DL_LIBS})
# Python's functions come from the process that loads the library.
target_link_options(hccl PRIVATE LINKER:-z,undefs)
set_source_files_properties(gloo.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(rounds.cpp PROPERTIES COMPILE_OPTIONS -O3)
configure_file(rendezvous.py "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/hccl_rendezvous.py" COPYONLY)

# CANN has some of the functions here; dlsym finds them through the dependency.
add_library(hcomm SHARED ../empty.cpp)
target_link_libraries(hcomm PRIVATE hccl)
target_link_options(hcomm PRIVATE LINKER:--allow-shlib-undefined)
