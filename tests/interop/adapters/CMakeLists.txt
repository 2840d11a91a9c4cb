cmake_minimum_required(VERSION 3.21)
project(pcoord_adapters C CXX)
enable_testing()

find_package(pcoord REQUIRED)
find_package(Threads REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
link_libraries(pcoord::pcoord Threads::Threads)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

set(root "${PROJECT_SOURCE_DIR}/../../..")
include("${root}/c_examples/data/embed.cmake")
add_library(check OBJECT "${root}/tests/support/check.c")
target_include_directories(check PUBLIC "${root}/tests/support" "${root}/tests/cxx")

function(add_cases program)
  foreach(case IN LISTS ARGN)
    add_test(NAME ${program}.${case} COMMAND ${program} ${case})
    set_tests_properties(${program}.${case} PROPERTIES TIMEOUT 120)
  endforeach()
endfunction()

function(add_elastic_cases program)
  pcoord_add_test(NAME ${program}.subgroups RANKS 4
    COMMAND ${program} subgroups_connect_beside_the_job)
  pcoord_add_test(NAME ${program}.generations RANKS 3 RUN_FLAGS --restart rejoin
    COMMAND ${program} outlast_a_hundred_generations)
  foreach(case IN ITEMS Killed NobodyLost FrozenNode)
    add_test(NAME ${program}.${case}
      COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/test_elastic.py" ${case})
    set_tests_properties(${program}.${case} PROPERTIES TIMEOUT 120
      ENVIRONMENT "LAUNCHER=$<TARGET_FILE:pcoord::cli>;PROGRAM=$<TARGET_FILE:${program}>")
  endforeach()
endfunction()

# Gloo
find_library(GLOO_LIBRARY gloo REQUIRED)
add_executable(gloo_allreduce "${root}/c_examples/gloo_allreduce.cpp")
target_link_libraries(gloo_allreduce PRIVATE "${GLOO_LIBRARY}")
pcoord_add_test(NAME gloo_allreduce RANKS 4 COMMAND gloo_allreduce)

add_executable(gloo_adapter gloo_adapter.cpp)
target_link_libraries(gloo_adapter PRIVATE "${GLOO_LIBRARY}" check)
add_elastic_cases(gloo_adapter)

# libtorch
add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE
  "${TORCH_PREFIX}/include" "${TORCH_PREFIX}/include/torch/csrc/api/include")
target_compile_features(torch INTERFACE cxx_std_20)
target_link_directories(torch INTERFACE "${TORCH_PREFIX}/lib")
target_link_libraries(torch INTERFACE torch_cpu c10)

add_executable(torch_train "${root}/c_examples/torch_train.cpp")
pcoord_embed_digits(torch_train)
target_link_libraries(torch_train PRIVATE torch)
pcoord_add_test(NAME torch_train RANKS 4 COMMAND torch_train)
set_tests_properties(torch_train PROPERTIES
  PASS_REGULAR_EXPRESSION "test accuracy (0\\.9|1\\.0)" FAIL_REGULAR_EXPRESSION "failed")

add_executable(torch_adapter torch_adapter.cpp)
target_link_libraries(torch_adapter PRIVATE torch check)
add_cases(torch_adapter store_answers_as_libtorchs_own tensor_shares_and_holds_its_batch)
add_elastic_cases(torch_adapter)
