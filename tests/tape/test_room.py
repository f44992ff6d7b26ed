"""Which freed pages go back to the system, by the resident size of a process of its own."""

from helpers import run_script


def test_the_pool_gives_back_only_what_would_set_a_peak():
    run_script("""
        from gluon_seeded._mx import memory
        from gluon_seeded.tape import buffers, room
        buffers.empty((50 << 18,))[:] = 1
        before, room._ceiling = memory.resident() >> 20, memory.resident()
        room.make(0, 40 << 20)
        assert (memory.resident() >> 20) > before - 2
        room.make(20 << 20, 0)
        assert 18 < before - (memory.resident() >> 20) < 30, before - (memory.resident() >> 20)
    """)


def test_stock_operators_that_take_more_than_was_guessed_set_a_peak_only_once():
    run_script("""
        import numpy as np
        from gluon_seeded._mx import memory
        from gluon_seeded.tape import buffers, room

        def step(freed_mb):
            buffers.empty((freed_mb << 18,))[:] = 1
            room.make_frugally(1 << 20)
            np.ones(200 << 20, np.uint8)
            room.make_frugally(0, 1 << 20)
            return memory.peak() >> 20

        first = step(1)
        assert step(60) < first + 20 and step(120) < first + 20
    """)
