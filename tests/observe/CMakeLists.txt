add_executable(stepper stepper.cpp)
target_compile_options(stepper PRIVATE -O1 -g)
target_link_libraries(stepper PRIVATE pcoord::pcoord Threads::Threads)

add_executable(marker marker.c)
target_compile_definitions(marker PRIVATE _GNU_SOURCE)
target_link_libraries(marker PRIVATE pcoord::pcoord Threads::Threads)

foreach(topic stacks slow hangs sections metrics trace)
  pcoord_python_cases(observe test_${topic}.py)
endforeach()
