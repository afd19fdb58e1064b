resilience4j:
  retry:
    instances:
      flights:
        maxAttempts: 3
        waitDuration: 30ms
        enableExponentialBackoff: true
        enableRandomizedWait: true
        retryExceptions:
          - ConnectionError
  circuitbreaker:
    instances:
      flights:
        slidingWindowSize: 20
        failureRateThreshold: 75
        waitDurationInOpenState: 700ms
        permittedNumberOfCallsInHalfOpenState: 4
  ratelimiter:
    instances:
      flights:
        limitForPeriod: 10
        limitRefreshPeriod: 100ms
        timeoutDuration: 100ms
  timelimiter:
    instances:
      flights:
        timeoutDuration: 300ms
  bulkhead:
    instances:
      flights:
        maxConcurrentCalls: 5
        maxWaitDuration: 100ms
