pcoord_cases(channel SOURCES support.c turns.c endings.c waiting.c VARIANTS shm tcp)
set_tests_properties(channel.a_message_has_1_gib_under_a_limit_of_16.shm
                     channel.a_message_has_1_gib_under_a_limit_of_16.tcp
                     PROPERTIES RESOURCE_LOCK memory)
pcoord_cases(channel_transport SOURCES support.c addresses.c faulty_peers.c)
set_tests_properties(channel_transport.another_user_is_refused PROPERTIES SKIP_RETURN_CODE 77)

pcoord_example(channel.c)
pcoord_test(example.channel example_channel)

pcoord_example(cartpole.cpp)
pcoord_test(example.cartpole
  ${Python3_EXECUTABLE} "${CMAKE_CURRENT_SOURCE_DIR}/check_cartpole.py" $<TARGET_FILE:example_cartpole>)
