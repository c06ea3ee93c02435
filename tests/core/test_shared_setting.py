from threadpoolctl import threadpool_info, threadpool_limits

from dspy_hbbops.surrogates.blas_threads import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_setting_is_restored_by_the_last_of_overlapping_blocks():
    with limit_blas_threads():
        pass  # Loads SciPy's BLAS.
    with threadpool_limits(2, "blas"):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        counts_inside = get_blas_thread_counts()
        second.__exit__(None, None, None)
        assert counts_inside == {1}
        assert get_blas_thread_counts() == {2}
