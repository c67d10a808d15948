from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def equal(reference, completion):
    return reference == completion


pool = ProcessPoolExecutor(1, get_context("fork"))


def in_a_process(reference, completion):
    return pool.submit(equal, reference, completion).result()
