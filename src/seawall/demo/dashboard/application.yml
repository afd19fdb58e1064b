resilience4j:
  circuitbreaker:
    configs:
      default:
        slidingWindowSize: 40
        minimumNumberOfCalls: 20
        slowCallDurationThreshold: 1s
        slowCallRateThreshold: 80
        waitDurationInOpenState: 5s
        permittedNumberOfCallsInHalfOpenState: 5
    instances:
      flights: {}
      hotels: {}
      payments: {}
      reviews: {}
      webhooks:
        slidingWindowSize: 4
        minimumNumberOfCalls: 4
        waitDurationInOpenState: 60s
  retry:
    configs:
      default:
        maxAttempts: 2
        waitDuration: 50ms
    instances:
      flights: {}
      payments: {}
  ratelimiter:
    instances:
      reviews:
        limitForPeriod: 16
        limitRefreshPeriod: 1s
        timeoutDuration: 0
        algorithm: sliding_window
  bulkhead:
    instances:
      hotels:
        maxConcurrentCalls: 20
