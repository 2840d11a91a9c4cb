cmake_minimum_required(VERSION 3.21)
project(pcoord_nccl C CXX CUDA)
enable_testing()

find_package(pcoord REQUIRED)
find_package(Threads REQUIRED)
link_libraries(pcoord::pcoord Threads::Threads)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Werror;--Werror=all-warnings>")

set(root "${PROJECT_SOURCE_DIR}/../../..")
add_library(check OBJECT "${root}/tests/support/check.c")
target_include_directories(check PUBLIC "${root}/tests/support" "${root}/tests/cxx")

function(add_cases program)
  foreach(case IN LISTS ARGN)
    add_test(NAME ${program}.${case} COMMAND ${program} ${case})
    set_tests_properties(${program}.${case} PROPERTIES TIMEOUT 120)
  endforeach()
endfunction()

find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 REQUIRED)
find_path(NCCL_INCLUDE nccl.h REQUIRED)
add_executable(nccl_allreduce "${root}/c_examples/nccl_allreduce.cu")
target_include_directories(nccl_allreduce SYSTEM PRIVATE "${NCCL_INCLUDE}")
target_link_libraries(nccl_allreduce PRIVATE "${NCCL_LIBRARY}")
pcoord_add_test(NAME nccl_allreduce RANKS 1 COMMAND nccl_allreduce)
set_tests_properties(nccl_allreduce PROPERTIES SKIP_RETURN_CODE 77)

add_executable(nccl_adapter nccl_adapter.cpp)
target_include_directories(nccl_adapter SYSTEM PRIVATE
  "${NCCL_INCLUDE}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(nccl_adapter PRIVATE check)
add_cases(nccl_adapter groups_share_their_own_ids lost_peer_aborts_a_collective
  lost_peer_ends_a_stuck_start arena_is_pinned_while_its_owner_lives)
