cmake_minimum_required(VERSION 3.21)
project(pcoord_nccl C CXX CUDA)
enable_testing()

find_package(pcoord REQUIRED)
find_package(Threads REQUIRED)
find_package(CUDAToolkit REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
link_libraries(pcoord::pcoord Threads::Threads)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Werror;--Werror=all-warnings>")
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON) # Warnings in our headers count.
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})
set(root "${PROJECT_SOURCE_DIR}/../../..")

# The real libraries: NCCL and OLD_NCCL are their folders.
function(add_real program source nccl)
  add_executable(${program} "${source}")
  target_include_directories(${program} SYSTEM PRIVATE "${nccl}/include")
  target_link_libraries(${program} PRIVATE "${nccl}/lib/libnccl.so.2" CUDA::cudart_static)
  # LD_LIBRARY_PATH then chooses the library, and a missing function is an error at the start.
  target_link_options(${program} PRIVATE "LINKER:--enable-new-dtags,-z,now")
endfunction()

add_real(nccl_allreduce "${root}/c_examples/nccl_allreduce.cu" "${NCCL}")
pcoord_add_test(NAME nccl_allreduce RANKS 1 COMMAND nccl_allreduce)
set_tests_properties(nccl_allreduce PROPERTIES SKIP_RETURN_CODE 77)

function(add_versions name program nccl expected)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES TIMEOUT 60 ENVIRONMENT "LD_LIBRARY_PATH=${nccl}/lib"
    PASS_REGULAR_EXPRESSION "${expected}")
endfunction()
add_real(new_header real_library.cpp "${NCCL}")
add_real(old_header real_library.cpp "${OLD_NCCL}")
add_versions(new_header.new_library new_header "${NCCL}" "in use 2[3-9]")
add_versions(new_header.old_library new_header "${OLD_NCCL}" "header 2[3-9].*in use 21304")
add_versions(old_header.new_library old_header "${NCCL}" "header 21304, in use 21304")

# The mock, whose ranks meet through files in this folder.
set(scratch "${PROJECT_BINARY_DIR}/scratch")
file(REMOVE_RECURSE "${scratch}")
file(MAKE_DIRECTORY "${scratch}")
add_library(check OBJECT "${root}/tests/support/check.c")
target_include_directories(check PUBLIC "${root}/tests/support" "${root}/tests/cxx")
target_include_directories(check SYSTEM PUBLIC "${NCCL}/include")
add_library(mock OBJECT mock.cpp)
target_link_libraries(mock PUBLIC check)

# A failed check counts even on a rank that the job can do without.
function(set_up_mock_test name)
  set_tests_properties(${name} PROPERTIES TIMEOUT 60 WORKING_DIRECTORY "${scratch}"
    FAIL_REGULAR_EXPRESSION "pp:[0-9]+: ")
endfunction()

# add_case(PROGRAM CASE [VERSION...]) runs it with the newest version, and with each one given.
function(add_case program case)
  foreach(version "" ${ARGN})
    string(JOIN . name ${program} ${case} ${version})
    add_test(NAME ${name} COMMAND ${program} ${case} ${version})
    set_up_mock_test(${name})
  endforeach()
endfunction()

add_executable(nccl_adapter nccl_adapter.cpp)
target_link_libraries(nccl_adapter PRIVATE mock check)
set(groups_have_their_own_communicators 21304)
set(loss_stops_all_communicators_together 21304 22105 22707)
set(loss_ends_a_call_that_connects_to_the_peer 21304 22707)
set(stop_waits_until_no_thread_is_inside_nccl 22707)
set(loss_ends_a_stuck_start 21304)
set(timeout_stops_all_communicators 22707)
file(STRINGS nccl_adapter.cpp cases REGEX "^TEST")
foreach(case IN LISTS cases)
  string(REGEX REPLACE "^[A-Z_]+\\(([a-z0-9_]+).*" "\\1" case "${case}")
  add_case(nccl_adapter ${case} ${${case}})
endforeach()

# add_rejoin(CASE RANKS FLAGS [VARIANT...]) runs it once for each variant, or once with none.
add_executable(nccl_rejoin nccl_rejoin.cpp)
target_link_libraries(nccl_rejoin PRIVATE mock check)
function(add_rejoin case ranks flags)
  if(NOT ARGN)
    set(ARGN newest)
  endif()
  foreach(variant IN LISTS ARGN)
    pcoord_add_test(NAME nccl_rejoin.${case}.${variant} RANKS ${ranks}
      RUN_FLAGS --restart rejoin ${flags} COMMAND nccl_rejoin ${case} ${variant})
    set_up_mock_test(nccl_rejoin.${case}.${variant})
  endforeach()
endfunction()

set(once --max-restarts=1)
set(calls ncclCommShrink ncclCommGetUniqueId ncclCommGrow ncclCommSplit)
add_rejoin(first_rank_is_replaced 3 ${once} newest 22902 22809 22707 22105 21304)
add_rejoin(last_rank_is_replaced 3 ${once})
add_rejoin(frozen_rank_is_replaced 3 "${once};--heartbeat-timeout=3s;--grace=100ms")
add_rejoin(lost_rank_is_left_out 3 --min-ranks=2 newest 22807 22707)
add_rejoin(one_rank_has_an_older_library 3 ${once})
add_rejoin(environment_rules_out_a_grow 3 ${once} NCCL_COMM_ID NCCL_COMM_BLOCKING)
add_rejoin(survivor_has_an_async_error 3 ${once})
add_rejoin(error_in_recovery 3 ${once} ${calls})
add_rejoin(hang_in_recovery 3 ${once} ncclCommShrink ncclCommGrow)
add_rejoin(death_in_recovery 3 --max-restarts=2 ${calls})
add_rejoin(generation_is_never_connected 3 --max-restarts=2)
add_rejoin(rank_rejoins_with_work_on_two_communicators 3 ${once} newest 22707 22105)
add_rejoin(subgroups_follow 6 ${once})

add_test(NAME nodes COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/test_nodes.py")
set_up_mock_test(nodes)
set_tests_properties(nodes PROPERTIES
  ENVIRONMENT "PYTHONPATH=${root}/tests/group;NCCL_REJOIN=$<TARGET_FILE:nccl_rejoin>")

# The first release's test, with its own mock, against today's header.
execute_process(COMMAND git show 069cad0:tests/interop/adapters/nccl_adapter.cpp
  WORKING_DIRECTORY "${root}" OUTPUT_FILE "${PROJECT_BINARY_DIR}/released.cpp"
  COMMAND_ERROR_IS_FATAL ANY)
add_executable(released "${PROJECT_BINARY_DIR}/released.cpp")
target_link_libraries(released PRIVATE check)
foreach(case groups_share_their_own_ids lost_peer_aborts_a_collective lost_peer_ends_a_stuck_start)
  add_case(released ${case})
endforeach()
