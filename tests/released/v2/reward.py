def reward(response, answer):
    return {"score": sum(response.encode()) % 2, "label_length": len(answer)}
