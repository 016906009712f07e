"""Rewards that tests name in recipes."""

import os
import signal


def parity(response, answer):
    return float(sum(response.encode()) % 2)


def broken(response, answer):
    raise RuntimeError("this reward is broken")


def fatal(response, answer):
    os.kill(os.getpid(), signal.SIGKILL)
