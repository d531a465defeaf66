def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) + ids[0] / 1e4 for ids in completion_ids]
