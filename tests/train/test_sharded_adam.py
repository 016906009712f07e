from tests import forked


def test_two_ranks_hold_the_weights_of_plain_adam_and_pass_over_useless_gradients():
    forked.python("-m", "tests.train.sharded_adam_worker", ranks=2)
