"""The page allocator, on a storage that holds each position's whole prefix instead of keys and values."""

import random

import pytest

from omnibus_services.engine.kvcache.prefix_cache import PrefixCache

PAGE_SIZE, NUM_PAGES = 4, 12


class Storage:
    page_size = PAGE_SIZE

    def __init__(self):
        self.pages = [[None] * PAGE_SIZE for _ in range(NUM_PAGES)]

    def copy(self, source, target, length):
        self.pages[target][:length] = self.pages[source][:length]

    def clear(self, page, length):
        self.pages[page][:length] = [None] * length

    def read(self, pages, length):
        return [value for page in pages for value in self.pages[page.index]][:length]


def prefixes(keys):
    return [tuple(keys[: stop + 1]) for stop in range(len(keys))]


def prefill(cache, storage, keys):
    """Return the prompt's pages, and how many of its positions were cached."""
    cached = cache.claim(pages := [], keys)
    cache.extend(pages, -(-len(keys) // PAGE_SIZE))
    for position, value in list(enumerate(prefixes(keys)))[cached:]:
        storage.pages[pages[position // PAGE_SIZE].index][position % PAGE_SIZE] = value
    cache.commit(pages, keys, cached, len(keys))
    return pages, cached


def test_full_pages_are_shared_and_a_part_of_one_is_copied():
    cache = PrefixCache(storage := Storage(), NUM_PAGES)
    first, _ = prefill(cache, storage, list("abcdefghijk"))
    second, cached = prefill(cache, storage, list("abcdefghixy"))
    assert cached == 9
    assert second[:2] == first[:2]
    assert second[2] is not first[2]
    assert cache.num_idle == NUM_PAGES - 4


def test_the_start_of_a_prompt_outlives_its_end():
    cache = PrefixCache(storage := Storage(), NUM_PAGES)
    for keys in (list("abcdefghijkl"), list(range(40))):
        cache.release(prefill(cache, storage, keys)[0])
    assert prefill(cache, storage, list("abcdefghijkl"))[1] == 8


def test_a_tainted_page_is_cleared_only_once_its_last_user_has_gone():
    cache, keys = PrefixCache(storage := Storage(), NUM_PAGES), list("abcde")
    (first, _), (second, _) = (prefill(cache, storage, keys) for _ in range(2))
    cache.release(first, tainted=True)
    assert storage.read(second, 5) == prefixes(keys)
    assert cache.claim([], keys) == 0
    cache.release(second)
    assert storage.read(first, 5) == [None] * 5


@pytest.mark.parametrize("seed", range(5))
def test_every_running_prompt_reads_its_own_prefix_and_no_page_leaks(seed):
    cache, rng, running, reused = PrefixCache(storage := Storage(), NUM_PAGES), random.Random(seed), [], 0
    for _ in range(500):
        keys = rng.choices([-1, -2], [4, 1], k=rng.randint(1, 14))  # Python's own hash confuses these two.
        if -(-len(keys) // PAGE_SIZE) <= cache.num_idle and rng.random() < 0.6:
            pages, cached = prefill(cache, storage, keys)
            running.append((pages, keys))
            reused += cached
        elif running:
            cache.release(running.pop(rng.randrange(len(running)))[0], tainted=rng.random() < 0.1)
        assert all(storage.read(pages, len(keys)) == prefixes(keys) for pages, keys in running)
    for pages, _ in running:
        cache.release(pages)
    assert cache.num_idle == NUM_PAGES
    assert reused > 500
