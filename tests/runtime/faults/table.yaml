# The tests of each row in the tables of docs/faults.md.
? Ranks differ in call, shape, type, operator, root, axis, algorithm or group lists; one array is empty;
  bytes are equal but types are not
: - test_a_mismatch_shows_each_call_and_its_line
Ranks compile different programs, or a rank is late for one:
- test_ranks_must_compile_the_same_program
- test_a_late_rank_is_named_from_inside_a_program
A rank exits with non-blocking calls pending:
- test_a_dropped_handle_finishes_or_fails_the_job_at_exit
- test_a_pending_recv_does_not_hold_up_an_exit
A `send` differs from its `recv`:
- test_a_send_must_match_its_recv
- test_messages_that_differ_are_named_on_both_sides
Ranks differ in their counts or lists, or one expects other `recv_counts` or `recv_sizes` than it is sent:
- test_ranks_and_lines_are_named
A slice of `ragged_all_to_all` lies outside an array:
- test_a_bad_slice_is_an_error_and_never_a_stray_write
Two of its slices overlap in `out`:
- test_a_bad_slice_is_an_error_and_never_a_stray_write
- test_any_two_slices_that_share_a_row_of_the_output_fail_the_call
A token names an expert that does not exist:
- test_a_bad_call_on_one_rank_is_refused_before_anything_is_sent
- test_an_id_out_of_range_names_its_token
- test_a_fault_is_named
One of several pending calls fails:
- test_an_error_belongs_to_the_call_that_caused_it
- test_a_pending_recv_has_a_deadline
Ranks pass `init` different options:
- test_worlds_fail_one_at_a_time
A rank is late for a collective, `barrier`, `split`, `subgroup`, `empty`, `send` or `recv`:
- test_a_late_rank_is_named_with_its_last_call
- test_a_late_rank_is_shown_where_it_is
Ranks wait in different groups, or both `send`:
- test_a_rank_that_waits_in_another_group_is_shown_there
- test_two_sends_wait_for_each_other
Simulated ranks deadlock:
- test_a_ring_of_sends_is_a_deadlock
A rank is late for `init`, and MPI has started:
- test_a_rank_that_misses_init_is_named
A rank never starts MPI:
- test_a_rank_that_never_starts_mpi_ends_the_job
A rank is stopped:
- test_a_stopped_rank_is_named
A rank of the same host dies:
- test_a_dead_rank_fails_only_the_calls_that_wait_for_it
- test_a_rank_that_dies_is_named_by_those_that_wait_in_gloo
A rank is killed, under a launcher:
- test_a_killed_rank_ends_the_job
The link between hosts is cut:
- test_a_cut_link_is_named_on_both_sides_and_ends_the_job
A rank closes the group or exits, or an exception takes it out of a `with` block:
- test_a_call_that_needs_a_rank_which_has_closed_names_it
- test_sys_exit_on_one_rank_fails_the_others_next_call
- test_leaving_a_with_block_fails_the_others_before_the_deadline
A rank works on after its last call, while the others close or exit:
- test_a_rank_that_owes_no_call_may_work_for_as_long_as_it_likes
- test_close_waits_for_nobody_and_all_have_left_only_with_the_last
An uncaught exception:
- test_an_exception_inside_with_ends_the_job
- test_an_exception_outside_with_ends_the_job
- test_an_exception_in_a_thread_ends_the_job_unless_that_is_a_daemon
The same in a daemon thread, such as a logger's:
- test_an_exception_in_a_thread_ends_the_job_unless_that_is_a_daemon
Ctrl-C on one rank:
- test_ctrl_c_in_a_call_ends_the_job
Ctrl-C in a call is caught:
- test_a_caught_interrupt_fails_the_call_on_the_other_ranks
A call is blocked inside MPI or NCCL:
- test_a_call_blocked_in_c_ends_the_job
A timeout is caught, and the late rank never comes:
- test_a_caught_timeout_does_not_become_a_hang_at_exit
The whole job is suspended and resumed:
- test_a_suspended_job_is_not_late
A forked child makes a call, or calls `cc.init`:
- test_a_forked_child_is_refused_and_its_exit_harms_nobody
A call on a failed group:
- test_a_failed_group_refuses_calls_and_closes
Closing twice, exiting without closing, or calling `MPI.Finalize`:
- test_closing_twice_is_harmless_and_later_calls_are_refused
- test_exiting_without_closing_finishes
- test_the_user_may_finalize_mpi
The launcher belongs to another MPI:
- test_a_foreign_launcher_is_refused
No MPI is installed:
- test_without_mpi_only_a_world_of_one_starts
One rank cannot use its GPU:
- test_all_ranks_fall_back_when_one_cannot_use_its_gpu
The store's host dies:
- test_the_death_of_the_stores_host_is_an_error
The store's host is stopped, or cut off:
- test_a_stopped_store_does_not_hold_up_the_deadline
- test_a_cut_link_is_named_on_both_sides_and_ends_the_job
The store never starts:
- test_a_store_that_never_starts_is_a_timeout
A rank is late for `init`, or gives another `size`:
- test_ranks_that_miss_init_or_differ_in_size_are_named
A rank of another host dies, and no launcher ends the job:
- test_a_rank_that_dies_unseen_is_named_by_its_lost_connection
- test_no_rank_waits_at_its_exit_for_one_that_has_died_on_another_host
Gloo finds no network:
- test_a_rank_whose_gloo_cannot_start_fails_the_first_call_on_all
A rank stalls, in our kernels or in NCCL:
- test_a_stalled_rank_is_named
A peer is late for a `send` or `recv`:
- test_a_peer_that_nccl_has_yet_to_connect_is_waited_for_on_the_host
A mismatch in our kernels, or between a `send` and its `recv`:
- test_mismatch_in_our_kernels
- test_another_message_than_the_one_expected_fails_the_group
A mismatch in NCCL, or ranks take different transports:
- test_mismatch_in_nccl
- test_check_compares_nccl_calls
- test_no_rank_gets_past_a_mismatch
Ranks replay different graphs, or graphs and eager calls in different orders:
- test_ranks_that_replay_in_another_order_have_a_mismatch
A graph runs at the same time as another one of its group, or as an eager call:
- test_a_call_beside_a_graph_is_an_error
- test_graphs_take_turns_and_one_that_starts_inside_another_is_shut_out
A result is wrong, and nothing raises the error:
- test_an_unobserved_failure_ends_the_job
- test_exiting_with_an_unobserved_error_is_a_failure
NCCL is stuck, and freeing GPU memory blocks the watchdog:
- test_nccl_is_aborted_while_the_watchdog_is_stuck_freeing_memory
Closing while a graph holds the group's calls through NCCL:
- test_closing_with_a_live_graph_finishes
- test_exit_pauses_only_for_a_thread_inside_the_block
