def assert_problem(response, status, code, detail=""):
    assert (response.status, response.headers["Content-Type"]) == (status, "application/problem+json")
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code)
    assert detail in problem["detail"]
