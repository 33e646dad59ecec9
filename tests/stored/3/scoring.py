
def low_ids(completion_ids, **kwargs):
    return [sum(1 - token / 600 for token in ids) / len(ids) for ids in completion_ids]
