add_executable(puppet puppet.c)
target_compile_definitions(puppet PRIVATE _GNU_SOURCE)
target_link_libraries(puppet PRIVATE pcoord::pcoord Threads::Threads)

pcoord_cases(elastic SOURCES parts.c)
foreach(topic votes rejoins recovery parts nodes coordinator meeting_points restart_all bad_input leaks)
  pcoord_python_cases(elastic test_${topic}.py)
endforeach()
